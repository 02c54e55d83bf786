"""Checks and times the package on a GPU, in parts of under 8 minutes, and writes one report.

Each check has its own process, so that a crash costs only that check. A part that runs out of time stops, and running
it again continues with the checks that have not passed. Every weight is random, and nothing is downloaded.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from scripts.gpu_checks.parts import PARTS, Check
from scripts.gpu_checks.report import PASSED, Report, Result

_SECONDS = 450
_CORES_FOR_A_CHECK, _MOST_AT_ONCE = 2, 8
_LINES_OF_A_FAILURE = 40


def parse() -> argparse.Namespace:
    listed = "\n".join(f"  {name:10}{part.summary}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        "scripts/gpu", description=__doc__, epilog=f"parts:\n{listed}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART[:CHECK]", help="default: every part, in the order below")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu"), help="the report's folder (default: runs/gpu)")
    parser.add_argument("--seconds", type=float, default=_SECONDS, help=f"each part's limit (default: {_SECONDS})")
    parser.add_argument("--again", action="store_true", help="also repeat the checks that have passed")
    parser.add_argument("--wheels", type=Path, help="a folder of pure-Python wheels to import, without installing them")
    parser.add_argument("--simulate", metavar="GPU", help="rehearse on a simulated GPU, such as h100, with tiny models")
    arguments = parser.parse_args()
    known = {*PARTS, *(f"{name}:{check.name}" for name, part in PARTS.items() for check in part.checks)}
    if unknown := [name for name in arguments.parts if name not in known]:
        parser.error(f"there is no part {unknown[0]}. Choose from: {', '.join(sorted(known))}")
    if arguments.wheels and not list(arguments.wheels.glob("*.whl")):
        parser.error(f"{arguments.wheels} has no wheels")
    return arguments


def main() -> None:
    arguments = parse()
    report = Report(arguments.output)
    with tempfile.TemporaryDirectory() as name:
        scratch, statuses = Path(name), []
        for wheel in arguments.wheels.glob("*.whl") if arguments.wheels else ():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch / "wheels")
        for wanted in arguments.parts or PARTS:
            statuses += run_part(*wanted.partition(":")[::2], report, scratch, arguments)
    print(f"The report is in {report.file}.")
    sys.exit(any(status not in PASSED for status in statuses))


def run_part(name: str, only: str, report: Report, scratch: Path, arguments: argparse.Namespace) -> list[str]:
    part, deadline = PARTS[name], time.monotonic() + arguments.seconds
    checks = [check for check in part.checks if only in ("", check.name)]
    checks = [check for check in checks if arguments.again or not report.has_passed(name, check.name)]
    cores = os.cpu_count() or 1
    at_once = 1 if part.is_timed else max(1, min(_MOST_AT_ONCE, cores // _CORES_FOR_A_CHECK))
    paths = [os.environ.get("PYTHONPATH", os.getcwd()), str(scratch / "wheels")]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    variables["TORCHTUNE_NEURON_CACHE"] = str(scratch / "cache")
    if at_once > 1:
        variables |= dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), str(cores // at_once))

    def run(check: Check) -> str:
        log = report.folder / f"{name}-{check.name}.log"
        result = run_check(check, deadline, scratch, log, variables, arguments.simulate)
        print(f"{name}:{check.name}: {result.status} ({result.seconds:.0f} s)", flush=True)
        report.add(name, check.name, result)
        return result.status

    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(run, checks))


def run_check(
    check: Check, deadline: float, scratch: Path, log: Path, variables: dict[str, str], simulated: str | None
) -> Result:
    start, file = time.monotonic(), scratch / f"{log.stem}.json"
    if start >= deadline:
        return Result("out of time")
    file.unlink(missing_ok=True)
    job = {"function": check.function, "arguments": check.arguments, "scratch": str(scratch), "result": str(file)}
    command = ["scripts.gpu_checks.worker", json.dumps(job | {"is_small": bool(simulated)})]
    if simulated:
        command = ["tests.support.simulated_gpu.rehearsal", simulated, *command]
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", *command], stdout=output, stderr=output, env=variables, start_new_session=True
        )
        try:
            status = "failed" if process.wait(deadline - start) else "ok"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            with suppress(ProcessLookupError):  # with the compiler's workers
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    found = json.loads(file.read_text()) if file.is_file() else {}
    if status != "ok":
        found["text"] = "\n".join(log.read_text(errors="replace").splitlines()[-_LINES_OF_A_FAILURE:])
    return Result(**{"status": status} | found, seconds=time.monotonic() - start)


if __name__ == "__main__":
    main()
