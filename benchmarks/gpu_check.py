"""Check a GPU: the graphs, reduced precision against fp32, the CUDA tests and the speed targets."""

import argparse
import subprocess
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from siamfast_cli.arguments import add_json_argument, add_model_arguments
from siamfast_cli.backend import ModelChoice
from siamfast_cli.benchmarking.engine_path import LockstepSessions, measure_engine
from siamfast_cli.benchmarking.grpc_path import measure_grpc
from siamfast_cli.benchmarking.load import Load
from siamfast_cli.benchmarking.workload import SIZES, Case
from siamfast_cli.main import run_script
from siamfast_cli.report import Report, Row, open_report
from siamfast_model import Engine
from siamfast_model.evaluation.overlap import compute_corner_iou
from siamfast_model.modeling.architectures.fpn.config import FpnConfig
from siamfast_model.runtime.backends.cuda_graph import BaseCudaGraphRunner
from siamfast_model.weights.files import load_weights

AGREEMENT_FRAME_COUNT = 6
MIN_MEAN_IOU = 0.95
STREAM_FPS = 25
MAX_P99_MS = 40
MIN_COMPLETED_FRACTION = 0.99
MAX_SINGLE_STREAM_MS = 3
MAX_TARGET_SCALING_RATIO = 3
"""The whole-frame model's limit on the time for 100 targets over the time for 10."""


class Plan(NamedTuple):
    batch_sizes: list[int]
    many_streams: Case
    single_stream: Case
    duration_s: float


FULL_PLAN = Plan([1, 4, 16, 64], Case(SIZES["720p"], 50, 100), Case(SIZES["1080p"], 100), 10)
SMALL_PLAN = Plan([1, 3], Case((320, 240), 3, 2), Case((320, 240), 10), 0.5)


def check_agreement(engine: Engine, reference: Engine, case: Case, batch_size: int) -> Row:
    """Compare a batch of streams with one fp32 stream. Each stream continues from its own boxes."""
    clip = case.load_clip()
    streams, reference_stream = (
        LockstepSessions(engine, clip, batch_size),
        LockstepSessions(reference, clip, 1),
    )
    overlaps, score_errors = [], []
    for _ in range(AGREEMENT_FRAME_COUNT):
        [expected] = reference_stream.track_next_frame()
        for result in streams.track_next_frame():
            overlaps.append(compute_corner_iou(result.boxes, expected.boxes))
            score_errors.append(np.abs(result.scores - expected.scores))
    is_finite = bool(np.isfinite(np.array(score_errors)).all())
    return {
        "precision": engine.info.precision,
        "batch": batch_size,
        "mean_iou": float(np.mean(overlaps)),
        "min_iou": float(np.min(overlaps)),
        "max_score_gap": float(np.max(score_errors)) if is_finite else None,
        "passed": is_finite and bool(np.mean(overlaps) >= MIN_MEAN_IOU),
    }


def check_warm_up(engine: Engine, target_count: int) -> Row:
    """Warm up `engine`. On a GPU, the check passes if every graph was captured and verified."""
    start_time, runner = time.monotonic(), engine.runner
    engine.warm_up(target_count)
    return {
        "warm_up_s": time.monotonic() - start_time,
        "graphs": runner.graph_count if isinstance(runner, BaseCudaGraphRunner) else 0,
        "device_mb": engine.get_device_memory_bytes() / 1e6,
        "passed": not isinstance(runner, BaseCudaGraphRunner) or runner.has_all_graphs,
    }


def run_cuda_tests() -> Row:
    root = Path(__file__).parents[1]
    # Other test modules import development packages that a GPU host may not have.
    paths = [path for path in root.glob("tests/**/test_*.py") if "mark.cuda" in path.read_text()]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", *map(str, sorted(paths))]
    process = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True, check=False)
    if process.returncode:
        print(process.stdout, flush=True)
    return {"pytest": process.stdout.strip().rpartition("\n")[2], "passed": not process.returncode}


def run_checks(report: Report, plan: Plan, model: ModelChoice) -> bool:
    """Report the graphs, the agreement and the CUDA tests, and return whether all passed."""
    # The reference must not round its products to TF32.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    engine, reference = model.load(), model._replace(precision="fp32").load()
    device, case, results = engine.info.device, plan.many_streams, []
    report.metadata["gpu"] = None if device == "cpu" else torch.cuda.get_device_name(device)
    report.metadata |= {"torch": torch.__version__, "model": engine.info._asdict()}

    def add_check(row: Row, table: str) -> None:
        report.add_rows([row], table)
        results.append(row["passed"])

    add_check(check_warm_up(engine, case.targets * case.streams), "graphs")
    for batch_size in plan.batch_sizes:
        add_check(check_agreement(engine, reference, case, batch_size), "agreement")
    add_check(run_cuda_tests(), "tests")
    return all(results)


def measure_speed(report: Report, plan: Plan, model: ModelChoice) -> None:
    fp32_model = model._replace(precision="fp32")

    def add_speed(row: Row) -> dict[str, Any]:
        report.add_rows([row], "speed")
        return row

    def measure_case(case: Case, case_model: ModelChoice) -> dict[str, Any]:
        return add_speed(measure_engine(case, case_model, plan.duration_s / 2))

    single = measure_case(plan.single_stream, model)
    few_targets = replace(plan.single_stream, targets=plan.single_stream.targets // 10)
    scaling_ratio = single["p50_ms"] / measure_case(few_targets, model)["p50_ms"]
    scaling_name = (
        f"time for {plan.single_stream.targets} targets over time for {few_targets.targets}"
    )
    report.add_rows([{"case": scaling_name, "ratio": scaling_ratio}], "target_scaling")
    single_fp32 = measure_case(plan.single_stream, fp32_model)
    batched = measure_case(plan.many_streams, model)
    unbatched_fp32 = measure_case(replace(plan.many_streams, streams=1), fp32_model)
    load = Load(plan.duration_s, STREAM_FPS, "jpeg")
    served = add_speed(measure_grpc(plan.many_streams, model, load))
    speedups = {
        "one stream": single["fps"] / single_fp32["fps"],
        "batched": batched["fps"] / unbatched_fp32["fps"],
        "served": served["fps"] / unbatched_fp32["fps"],
    }
    report.add_rows(
        [{"case": name, "times_fp32": ratio} for name, ratio in speedups.items()], "ratios"
    )
    if plan is not FULL_PLAN:
        return
    if isinstance(load_weights(model.weights).config, FpnConfig):
        name = f"1080p, {scaling_name} at most {MAX_TARGET_SCALING_RATIO}"
        targets = {name: scaling_ratio <= MAX_TARGET_SCALING_RATIO}
    else:
        is_sustained = served["fps"] >= MIN_COMPLETED_FRACTION * served["offered_fps"]
        targets = {
            f"100 streams of 720p, 50 targets, {STREAM_FPS} fps, p99 under {MAX_P99_MS} ms": (
                is_sustained and served["p99_ms"] < MAX_P99_MS
            ),
            f"1080p, 100 targets, under {MAX_SINGLE_STREAM_MS} ms in the engine": (
                single["p50_ms"] < MAX_SINGLE_STREAM_MS
            ),
        }
    report.add_rows(
        [{"target": name, "met": is_met} for name, is_met in targets.items()], "targets"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="run small cases, for a CPU")
    parser.add_argument(
        "--checks-only",
        action="store_true",
        help="check the graphs, the agreement and the CUDA tests, and measure no speed",
    )
    add_json_argument(parser)
    add_model_arguments(parser)
    parser.set_defaults(device="cuda")
    args = parser.parse_args()
    start_time = time.monotonic()
    plan, model = SMALL_PLAN if args.small else FULL_PLAN, ModelChoice.from_args(args)
    with open_report(args.json) as report:
        has_passed = run_checks(report, plan, model)
        if not args.checks_only:
            try:
                measure_speed(report, plan, model)
            except Exception as error:
                # The report must still be saved, with the results up to the error.
                traceback.print_exc()
                report.add_rows([{"speed": repr(error), "passed": False}], "errors")
                has_passed = False
        report.metadata["seconds"] = time.monotonic() - start_time
    return 0 if has_passed else 1


if __name__ == "__main__":
    raise SystemExit(run_script(main))
