"""`SOCKET PYTHON MODULE...`: imports the modules, and forks a watcher for each client. That forks the program."""

import contextlib
import gc
import importlib
import marshal
import os
import resource
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading

OWNER = 0  # standard input, which closes when the tests end
READ_AT_START = ("PYTHON", "OMP_", "MKL_", "OPENBLAS_", "ATEN_", "LD_", "LC_", "LANG", "TZ", "TORCH_CPP_")  # by C code
READ_AGAIN = {"TMPDIR", "TEMP", "TMP", "TORCHINDUCTOR_CACHE_DIR"}
LIMITS = (resource.RLIMIT_FSIZE, resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_NOFILE)


def import_all(modules):
    """Returns the names of the environment variables that the imports read."""
    read, kind = set(), type(os.environ)
    get = kind.__getitem__

    def noting(variables, name):
        if sys._getframe(1).f_code.co_name not in ("copy", "__iter__"):  # which read every variable
            read.add(name)
        return get(variables, name)

    kind.__getitem__ = noting
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # or each fork's collector would walk, and so copy, all of these objects
    gc.enable()
    kind.__getitem__ = get
    assert len(os.listdir("/proc/self/task")) == 1, "an import started a thread, which a fork would lose"
    return read - READ_AGAIN


def can_fork_for(request, variables, read):
    """Whether a fork would start in the same state as a new Python process of the client's."""
    theirs = request["variables"]
    names = [name for name in variables.keys() | theirs.keys() if name in read or name.startswith(READ_AT_START)]
    return all(variables.get(name) == theirs.get(name) for name in names) and place(request["pid"]) == place(
        os.getpid()
    )


def place(pid):
    with contextlib.suppress(OSError):
        return [os.readlink(f"/proc/{pid}/ns/{kind}") for kind in ("net", "mnt", "user")], os.sched_getaffinity(pid)


def next_client(listener):
    if OWNER in select.select([listener, OWNER], [], [])[0]:
        os._exit(0)
    return listener.accept()[0]


def watch(client, pid):
    """Passes the client's signals to the program, and the program's exit status back. Kills it if the client goes."""

    def listen():
        with contextlib.suppress(OSError):
            while OWNER not in select.select([client, OWNER], [], [])[0] and (number := client.recv(1)):
                os.kill(pid, number[0])
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=listen, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)  # what it left running
    with contextlib.suppress(OSError):
        client.sendall(marshal.dumps(status))


def take_over(request, streams):
    """Gives this fork what a child of the client would have inherited, and what a new process draws afresh."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(request["variables"])
    os.chdir(request["folder"])
    os.umask(request["umask"])
    for limit in LIMITS:
        resource.setrlimit(limit, resource.prlimit(request["pid"], limit))
    tempfile.tempdir = None
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    sys.path.insert(0, request["folder"])
    importlib.invalidate_caches()


def serve(listener, modules):
    """Returns only in a program's fork, with its module and arguments."""
    variables = dict(os.environ)
    client = next_client(listener)
    read = import_all(modules)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that nobody need wait for the watchers
    while os.fork():
        client.close()
        client = next_client(listener)
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a shell's background job would lack
    streams = socket.recv_fds(client, 1, 3)[1]
    with client.makefile("rb") as requests:
        request = marshal.load(requests)
    client.sendall(marshal.dumps(is_forked := can_fork_for(request, variables, read)))
    if not is_forked or not client.recv(1, socket.MSG_PEEK):
        os._exit(0)
    if pid := os.fork():
        for stream in streams:
            os.close(stream)
        watch(client, pid)
        os._exit(0)
    os.setsid()
    client.close()
    take_over(request, streams)
    return request["words"]


if __name__ == "__main__":
    descriptor, python, *modules = sys.argv[1:]
    sys.argv[:] = serve(socket.socket(fileno=int(descriptor)), modules)
    sys.executable = python  # so that torchrun's workers are forks too
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
