"""The commands and their flags."""

import argparse
import csv
import re
from collections.abc import Sequence

_OVERRIDE_PREFIX = "--config."
_OVERRIDE_HELP = "Set any key of the config with --config.KEY=VALUE, as in --config.steps=500."
_SOURCE_HELP = "a directory in the dataset's published layout, a metadata.csv, or tfds:NAME"


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    # argparse cannot declare a family of flags, so declare those that are present.
    keys = {flag.partition("=")[0] for flag in argv if flag.startswith(_OVERRIDE_PREFIX)}
    parser = _create_parser(keys)
    arguments = parser.parse_args(argv)
    arguments.overrides = {
        key.removeprefix(_OVERRIDE_PREFIX): getattr(arguments, key)
        for key in keys
        if key in arguments
    }
    return arguments


def _create_parser(override_flags: set[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="acnn", description="Convolution whose filters are generated from side information."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, *, overrides: bool = False) -> argparse.ArgumentParser:
        epilog = _OVERRIDE_HELP if overrides else None
        subparser = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        for flag in override_flags if overrides else ():
            subparser.add_argument(flag, dest=flag, help=argparse.SUPPRESS)
        return subparser

    demo = add_command("demo", "Train small deblurring networks offline, and plot their results.")
    demo.add_argument("--workdir", default="runs/demo", metavar="DIR", help="default: %(default)s")

    metadata = add_command("metadata", "Write a table of photos and their EXIF values.")
    metadata.add_argument("directory", metavar="DIRECTORY")
    metadata.add_argument("--out", metavar="FILE.csv", help="default: DIRECTORY/metadata.csv")
    metadata.add_argument("--all", action="store_true", help="also list photos that lack values")

    train = add_command(
        "train",
        "Train a config. Run it again, with or without --config, to resume.",
        overrides=True,
    )
    compare = add_command("compare", "Find out whether side information helps.", overrides=True)
    for subparser in (train, compare):
        subparser.add_argument(
            "--config",
            required=subparser is compare,
            help="EXPERIMENT:VARIANT or FILE.py[:VARIANT]",
        )
        subparser.add_argument("--workdir", required=True, metavar="DIR")
    compare.add_argument("--seeds", type=int, default=5, metavar="N", help="default: %(default)s")
    compare.add_argument(
        "--match",
        choices=["parameters", "macs"],
        default="parameters",
        help="the cost that the models share; default: %(default)s",
    )
    compare.add_argument("--sweep-layers", action="store_true", help="adapt each layer alone too")
    compare.add_argument("--wrong-side", action="store_true", help="test with wrong side values")

    sweep = add_command("sweep", "Search a grid of config values on validation.", overrides=True)
    sweep.add_argument("--config", required=True, help="EXPERIMENT:VARIANT or FILE.py[:VARIANT]")
    sweep.add_argument(
        "--grid",
        action="append",
        required=True,
        type=_parse_grid_axis,
        metavar="KEY=A,B,C",
        help="the values of a config key; put a value that has commas in double quotes",
    )
    sweep.add_argument("--workdir", required=True, metavar="DIR")
    sweep.add_argument("--seeds", type=int, default=1, metavar="N", help="default: %(default)s")
    sweep.add_argument("--index", type=int, metavar="I", help="train only run I, counting from 0")
    sweep.add_argument("--count", type=int, metavar="N", help="train runs I, I + N, I + 2N, ...")
    sweep.add_argument("--json", action="store_true", help="print one JSON object")

    evaluate = add_command("evaluate", "Score a model's best checkpoint on the test split.")
    predict = add_command(
        "predict", "Apply a model to images, and write predictions.csv and any images."
    )
    export = add_command("export", "Write a model as StableHLO for CPU, GPU and TPU, or as ONNX.")
    report = add_command("report", "Write a page about a model, a comparison, a sweep or a table.")
    for subparser in (evaluate, predict, export, report):
        subparser.add_argument("model", metavar="MODEL", help="a run directory or a bundled model")
        subparser.add_argument("--config", metavar="FILE.py", help="for a run of your own task")
    for subparser in (evaluate, report):
        subparser.add_argument("--data", metavar="SOURCE", help=_SOURCE_HELP)
    report.add_argument("--out", required=True, metavar="FILE.html")
    evaluate.add_argument("--split", choices=["test", "validation"], default="test")
    predict.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="an image, a directory or a CSV"
    )
    for subparser, side_help in (
        (predict, "a side value of all the inputs, or a .npy map; without any, it is estimated"),
        (export, "freezes the model at this side value"),
    ):
        subparser.add_argument("--out", required=True, metavar="DIR")
        subparser.add_argument(
            "--side",
            action="append",
            default=[],
            type=_parse_assignment,
            metavar="NAME=VALUE",
            help=side_help,
        )
    export.add_argument("--size", type=_parse_size, metavar="HEIGHTxWIDTH", help="of the images")
    export.add_argument("--format", choices=["stablehlo", "onnx"], default="stablehlo")
    predict.add_argument("--region", metavar="MASK", help="an image, white where people count")

    reproduce = add_command("reproduce", "Train and score a table's models.", overrides=True)
    reproduce.add_argument("table", metavar="TABLE", help="such as table5 or table6")
    reproduce.add_argument("--data", default="", metavar="SOURCE", help=_SOURCE_HELP)
    reproduce.add_argument("--workdir", required=True, metavar="DIR")
    reproduce.add_argument("--seeds", type=int, metavar="N", help="instead of each row's default")

    benchmark = add_command("benchmark", "Time our code beside its peers.")
    suites = [
        "layer",
        "maps",
        "tiles",
        "motion",
        "step",
        "frame",
        "methods",
        "features",
        "boosting",
    ]
    benchmark.add_argument("suite", nargs="?", choices=suites)
    benchmark.add_argument("--data", default="", metavar="SOURCE", help="images to boost on")
    for subparser in (evaluate, compare, benchmark):
        subparser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", text)):
        raise argparse.ArgumentTypeError(f"expected a size such as 240x320, got {text!r}")
    return int(match[1]), int(match[2])


def _parse_grid_axis(text: str) -> tuple[str, list[str]]:
    key, equals, values = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=A,B,C, such as steps=100,200, got {text!r}")
    return key.strip(), next(csv.reader([values], skipinitialspace=True))


def _parse_assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as noise=0.3, got {text!r}")
    return name.strip(), value
