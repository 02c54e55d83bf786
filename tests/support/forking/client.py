"""`FOLDER ARGUMENT...`: a proxy for a fork of the server in that folder. It imports little, to start quickly."""

import marshal
import os
import signal
import socket
import sys

FORKED = ("torchtune_neuron", "torch.distributed.run", "tests.")
PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def run_in_fork(folder, words):
    """Returns the exit status, or None if the server declines."""
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rb") as replies:
        server.connect(f"{folder}/{int(os.environ.get('RANK', '').endswith(tuple('13579')))}")
        socket.send_fds(server, [b"."], [0, 1, 2])
        request = {"words": words, "variables": dict(os.environ), "folder": os.getcwd(), "pid": os.getpid()}
        request["umask"] = os.umask(0)
        os.umask(request["umask"])
        server.sendall(marshal.dumps(request))
        if not marshal.load(replies):
            return None

        def pass_on(number, frame):
            try:  # noqa: SIM105
                server.send(bytes([number]))
            except OSError:  # the fork has just ended
                pass

        for number in PASSED_ON:
            signal.signal(number, pass_on)
        server.send(b"\0")  # signal 0 does nothing, and tells the server to start the program
        return marshal.load(replies)


def main(folder, *arguments):
    words = arguments[1:] if arguments[:1] == ("-u",) else arguments
    if len(words) > 1 and words[0] == "-m" and words[1].startswith(FORKED):
        try:
            status = run_in_fork(folder, words[1:])
        except (OSError, EOFError) as error:
            sys.exit(f"The server that forks has gone ({error!r}). Its logs are in {folder}.")
        if status is not None:
            if status < 0:
                if status != -signal.SIGKILL:
                    signal.signal(-status, signal.SIG_DFL)
                os.kill(os.getpid(), -status)
            sys.exit(status)
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
