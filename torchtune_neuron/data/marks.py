"""What a row says about itself: its weight, and the label that marks its answer as good or bad."""


class LeftOut(Exception):
    """A row whose own mark says not to train it. It is counted, but not as lost."""


class Refused(Exception):
    """A fault of a whole column, which `on_bad_row=skip` must not skip. Whoever catches it adds the place."""
