"""Derives the kernel and link efficiencies of costmodel/device.cc from measured timings.

Usage: SHARDWRIGHT_DATA=DIR python3 tools/fit_devices.py

Each efficiency is the median of achieved over peak rate, on calls large enough for that rate to
matter. docs/cost-model.md names the sources of the data.
"""

import csv
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

Row = dict[str, str]
Sample = tuple[str, str, float]  # Device, figure, value.

# The data's device names, by the row of devices.csv that has their peaks.
SHEETS = {
    "V100-SXM2": "V100-SXM2",
    "V100-PCIe-32": "V100-SXM2",
    "A100-SXM-80": "A100-SXM-80",
    "A100-80-unspecified": "A100-SXM-80",
    "H100-SXM": "H100-SXM",
    "H100-unspecified": "H100-SXM",
    "H200-SXM": "H200-SXM",
    "B200-SXM": "B200-SXM",
}
LARGE_MICROSECONDS = 300


def read(name: str) -> list[Row]:
    with (Path(os.environ["SHARDWRIGHT_DATA"]) / "measured" / name).open() as file:
        return list(csv.DictReader(file))


def numbers(row: Row, *columns: str) -> list[float]:
    return [float(row[column]) for column in columns]


def samples() -> Iterator[Sample]:
    sheets = {row["device"]: row for row in read("devices.csv")}

    def rows(name: str) -> Iterator[tuple[Row, str, float]]:
        for row in read(name):
            if row["gpu"] in SHEETS:
                yield row, SHEETS[row["gpu"]], float(row["time_us"])

    def peak(device: str, column: str) -> float:
        return float(sheets[device][column])

    for row, device, time in rows("gemm.csv"):
        batch, m, n, k = numbers(row, "batch", "m", "n", "k")
        if min(m, n, k) >= 1024 and time > LARGE_MICROSECONDS:
            rate = 2 * batch * m * n * k / time / 1e6
            yield device, f"matmul {row['dtype']}", rate / peak(device, f"{row['dtype']}_TFLOPs")
        elif max(m, n, k) <= 256 and batch == 1:
            yield device, "launch microseconds", time
        elif m <= 16 and n * k >= 2**26 and row["dtype"] == "bf16":
            yield device, "memory, thin matmul", 2 * n * k / time / 1e3 / peak(device, "hbm_GBps")

    for row, device, time in rows("attention.csv"):
        batch, seq, heads, qk, v = numbers(
            row, "batch", "seq", "heads", "qk_head_dim", "v_head_dim"
        )
        flops = 2 * batch * heads * seq * seq * (qk + v) / (1 + int(row["causal"]))
        flops *= 2.5 if row["direction"] == "bwd" else 1
        if seq >= 4096 and time > LARGE_MICROSECONDS:
            rate = flops / time / 1e6
            yield device, f"attention {row['direction']}", rate / peak(device, "fp16_TFLOPs")

    for row, device, time in rows("elementwise.csv"):
        size = float(row["rows"]) * float(row["cols"]) * (4 if row["dtype"] == "fp32" else 2)
        if row["op"] == "add" and size >= 2**26:
            yield device, "memory, add", 3 * size / time / 1e3 / peak(device, "hbm_GBps")

    for row, device, time in rows("collectives.csv"):
        if row["suspect"] == "1" or row["op"] not in ("all_gather", "reduce_scatter", "all_reduce"):
            continue
        size, bus, nodes, ranks = numbers(row, "size_bytes", "busbw_GBps", "n_nodes", "n_gpus")
        where = "in a node" if nodes == 1 else f"between nodes, {row['system']}"
        if size <= 2**15 and ranks >= 8:
            yield device, f"{row['op']} microseconds {where}, {ranks:.0f} ranks", time
        if size >= 2**27 and ranks == 2 and nodes == 1:
            yield device, f"{row['op']} in a pair", bus / peak(device, "link_GBps_per_direction")
        if size >= 2**27 and ranks >= 8:
            link = peak(device, "link_GBps_per_direction")
            if nodes > 1:
                link = peak(device, "nic_Gbps_per_device") / 8 * ranks / nodes
            yield device, f"{row['op']} {where}", bus / link


def main() -> None:
    groups: dict[tuple[str, str], list[float]] = defaultdict(list)
    for device, figure, value in samples():
        groups[device, figure].append(value)
    for (device, figure), values in sorted(groups.items()):
        print(f"{device:12} {figure:72} {statistics.median(values):7.3f}  ({len(values)} rows)")


if __name__ == "__main__":
    main()
