"""`python -m acnn_jax.experiments.converters DATASET SOURCE_DIRECTORY OUTPUT_DIRECTORY`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from acnn_jax.errors import UsageError

from . import mpiigaze, office_caltech, sample, yale
from .image_dataset import write_image_dataset


def main(argv: Sequence[str] | None = None) -> None:
    """Converts one dataset, and prints the path of its metadata.csv."""
    parser = argparse.ArgumentParser(description="Converts a dataset to images and a metadata.csv.")
    subparsers = parser.add_subparsers(required=True)
    for name, module, read_records in (
        ("mpiigaze", mpiigaze, mpiigaze.read_mpiigaze),
        ("office-caltech", office_caltech, office_caltech.read_office_caltech),
        ("sample", sample, sample.read_sample),
        ("yale", yale, yale.read_yale),
    ):
        subparser = subparsers.add_parser(name, description=module.__doc__)
        subparser.set_defaults(read_records=read_records)
        subparser.add_argument("source_directory", type=Path)
        subparser.add_argument("output_directory", type=Path)
        subparser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    subparsers.choices["mpiigaze"].add_argument(
        "--eyes-per-person", type=int, default=3000, help="at most; default: %(default)s"
    )
    subparsers.choices["office-caltech"].add_argument("--rotate", action="store_true")
    options = vars(parser.parse_args(argv))
    if options["seed"] < 0:
        parser.error(f"--seed must not be negative, got {options['seed']}.")
    output_directory = options.pop("output_directory")
    try:
        print(write_image_dataset(options.pop("read_records")(**options), output_directory))
    except (UsageError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
