"""The probe's command line."""

import argparse
import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

from shardwright import Error
from shardwright._client import binary
from shardwright._runtime.world import choose_device
from shardwright.probe import measure


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="torchrun --nproc-per-node N -m shardwright.probe",
        description="Times the devices, links and host of this job, for `shardwright calibrate`.",
    )
    parser.add_argument("-o", "--output", type=Path, default="probe.json", help="rank 0 writes it")
    parser.add_argument("--cpu", action="store_true", help="even if there is an accelerator")
    parser.add_argument(
        "--longest",
        type=float,
        default=0.02,
        help="sizes grow until one call takes so many seconds",
    )
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("run this under torchrun, with one rank for each device")
    if os.environ["RANK"] == "0" and not options.output.absolute().parent.is_dir():
        parser.error(f"the folder of {str(options.output)!r} does not exist")
    device = choose_device("cpu" if options.cpu else None)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        measurements = measure(device, options.longest)
        if dist.get_rank() == 0:
            binary.write_atomically(options.output, json.dumps(measurements))
            print(f"wrote {str(options.output)!r}; give it to `shardwright calibrate`")
    except Error as error:
        sys.exit(f"error: {error}")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
