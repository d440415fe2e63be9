"""Validates `config.model`, and creates the network that it names."""

from ml_collections import ConfigDict

from acnn_jax.errors import UsageError

from ..common.density.model import MapNet
from .mcnn import MCNN
from .patches import PatchNet
from .ridge import PatternRidge

type CountingModel = PatchNet | MapNet | MCNN | PatternRidge


def create_model(config: ConfigDict) -> CountingModel:
    match config.model.network:
        case "patch":
            return _create_patch_net(config.model, config.data)
        case "map":
            return _create_map_net(config.model, config.data)
        case "mcnn":
            return MCNN(config.model.density_scale)
        case "ridge":
            return PatternRidge()
    raise UsageError(
        f"config.model.network must be patch, map, mcnn or ridge, got {config.model.network!r}."
    )


def _create_map_net(config: ConfigDict, data_config: ConfigDict) -> MapNet:
    if config.blocks not in (3, 4):
        raise UsageError(f"config.model.blocks must be 3 or 4, got {config.blocks}.")
    if not data_config.colour:
        raise UsageError("config.data.colour must be True for the map network, got False.")
    return MapNet(
        conditioning=config.conditioning,
        block_count=config.blocks,
        pretrained=config.pretrained,
        width=config.width,
        dilations=tuple(config.dilations),
        hidden=tuple(config.hidden),
    )


def _create_patch_net(config: ConfigDict, data_config: ConfigDict) -> PatchNet:
    if len(config.filters) not in (2, 3):
        raise UsageError(f"config.model.filters must list 2 or 3 stages, got {config.filters}.")
    if len(config.conditioning) != len(config.filters):
        raise UsageError(
            f"config.model.conditioning must have one mode for each of {len(config.filters)} "
            f"stages, got {config.conditioning!r}."
        )
    if config.padding not in ("neighbours", "zeros"):
        raise UsageError(
            f"config.model.padding must be neighbours or zeros, got {config.padding!r}."
        )
    if not 1 <= config.stride <= 32:
        raise UsageError(f"config.model.stride must be from 1 to 32, got {config.stride}.")
    if config.normalised and tuple(data_config.side) != ("perspective",):
        raise UsageError(
            "config.data.side must be ('perspective',) for normalized patches, "
            f"got {data_config.side!r}."
        )
    return PatchNet(
        conditioning=tuple(config.conditioning),
        filters=tuple(config.filters),
        hidden=tuple(config.hidden),
        stride=config.stride,
        pad_with_neighbors=config.padding == "neighbours",
        normalize_patches=config.normalised,
        density_scale=config.density_scale,
    )
