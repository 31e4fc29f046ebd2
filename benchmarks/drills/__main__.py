"""python -m benchmarks.drills [NAME ...]. Exits with 1 if a check fails."""

import argparse
import logging
import shutil
import sys

from benchmarks.drills import cameras, memory, overload, restarts, soak

DRILLS = {
    "restarts": restarts,
    "cameras": cameras,
    "soak": soak,
    "overload": overload,
    "memory": memory,
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.drills")
    parser.add_argument("drills", nargs="*", help=f"any of {', '.join(DRILLS)}; default: all")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    names = args.drills or list(DRILLS)
    if not set(names) <= set(DRILLS):
        parser.error(f"the drills are {', '.join(DRILLS)}")
    for name, tool in (("restarts", "nginx"), ("cameras", "mediamtx")):
        if name in names and not shutil.which(tool):
            parser.error(f"the {name} drill needs {tool} on PATH: run it with make drills")
    # The SDK logs a warning for each resume and reconnection, which the drills cause on purpose.
    logging.disable(logging.WARNING)

    all_passed = True
    for name in names:
        print(f"{name}: {DRILLS[name].__doc__}", flush=True)
        result = DRILLS[name].run_drill(args.device)
        for label, value in result.measurements.items():
            print(f"  {label:48} {value}")
        for check, has_passed in result.checks.items():
            print(f"  {check:48} {'pass' if has_passed else 'FAIL'}", flush=True)
        all_passed &= all(result.checks.values())
    return int(not all_passed)


if __name__ == "__main__":
    sys.exit(main())
