"""Starts a recipe's processes through torchrun, and keeps torchrun's own logging out of their output."""

import logging
import os
import signal
import sys
from itertools import takewhile
from typing import Any

from torchtune_neuron.backends import Backend
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import TuneError

_SECONDS_TO_SAVE = 3600  # after a signal; torchrun's default of 30 is too short for a large model
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def flags_from_environment(flags: list[str], processes: int) -> list[str]:
    """Returns torchrun's flags for the rank that a scheduler set in the environment. Explicit flags override it."""
    rank, size, host = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    has_peers = bool(rank and host) and size.isdecimal() and int(size) > 1
    if has_peers and not flags and processes == 1:
        return flags  # this process is its node's only worker
    for name in _RANK_VARIABLES:
        os.environ.pop(name, None)
    if not has_peers or "PET_NNODES" in os.environ or any(flag.startswith("--nnodes") for flag in flags):
        return flags
    joining = [f"--nnodes={size}", f"--node_rank={rank}", f"--master_addr={host}"]
    joining.append(f"--master_port={os.environ.get('MASTER_PORT', 29500)}")
    if flags:
        log.warning(f"WORLD_SIZE is {size}, but this node trains alone. To join the others, add: {' '.join(joining)}")
    return flags or joining


def split_arguments(arguments: list[str]) -> tuple[list[str], str | None, list[str]]:
    """Splits a command line into torchrun's flags, the recipe if it names one, and the remaining arguments."""
    before_config = list(takewhile(lambda word: word.partition("=")[0] != "--config", arguments))
    start = 0
    if before_config and arguments[0].startswith("-"):
        from torch.distributed.run import get_args_parser

        parser = get_args_parser()
        parser.prog, parser.usage = "tune run", "tune run [torchrun flags] [RECIPE] [--config NAME] [key=value ...]"
        # torchrun's parser needs a script after its flags, so it gets a placeholder.
        start = len(before_config) - len(parser.parse_args([*before_config, "RECIPE"]).training_script_args)
    if start == len(before_config) or ("=" in arguments[start] and not os.path.isfile(arguments[start])):
        return arguments[:start], None, arguments[start:]
    return arguments[:start], arguments[start], arguments[start + 1 :]


def run(flags: list[str], recipe: list[str], default_processes: int, backend: Backend) -> None:
    from torch.distributed import run as launcher
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SECONDS_TO_SAVE))
    # If a flag is given twice, the later one wins.
    options = launcher.parse_args(
        [f"--nproc-per-node={default_processes}", *flags, "-m", "torchtune_neuron", "run", *recipe]
    )
    if not hasattr(options, "shutdown_timeout"):
        _wait_after_a_signal(int(os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]))
    names_a_host = options.rdzv_endpoint or any("master" in flag for flag in flags)
    if str(options.nnodes) in ("1", "1:1") and not names_a_host:
        options.standalone, options.local_addr = True, options.local_addr or "127.0.0.1"
    backend.configure_environment(launcher.determine_local_world_size(options.nproc_per_node))
    if "LOGLEVEL" not in os.environ:
        logging.disable(logging.ERROR)
    try:
        launcher.run(options)
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as error:
        statuses = {rank: failure.exitcode for rank, failure in error.failures.items()}
        # A worker that exited has printed why, but a killed one could not. torchrun ends the others with SIGTERM.
        for rank, status in statuses.items():
            if status < 0 and status != -signal.SIGTERM:
                hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
                raise TuneError(f"Rank {rank} was killed by {signal.Signals(-status).name}.{hint}") from None
        sys.exit(max(1, *statuses.values()))
    finally:
        logging.disable(logging.NOTSET)


def _wait_after_a_signal(seconds: int) -> None:
    """Makes torchrun wait `seconds` for its workers after a signal.

    Before torch 2.12, torchrun has no option for this. It passes `death_sig` only when the whole job shuts down.
    """
    from torch.distributed.elastic.multiprocessing.api import PContext

    close = PContext.close

    def patient_close(context: PContext, death_sig: Any = None, timeout: int = 30) -> None:
        close(context, death_sig, seconds if death_sig else timeout)

    PContext.close = patient_close  # type: ignore[method-assign,assignment]
