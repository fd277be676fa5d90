"""Whether a store has what a probe reads."""

from collections.abc import Sequence

import numpy as np

from actcache import Store, UserError
from actcache.model import ModelIdentity
from actcache.settings import layers_text
from probes.bank.corpus import Corpus
from probes.bank.space import frame_of
from probes.core.features import Features, check_model
from probes.core.probe import Probe


def check_features(features: Features, store: Store, model: ModelIdentity) -> None:
    """Refuse a store that lacks these activations of that model. An adapter makes no difference."""
    check_model(store.model, model, f"The store {store.name}")
    if not set(features.sites) <= set(store.sites):
        raise UserError(
            f"The store {store.name} has the sites {','.join(store.sites)}, and {features.site} is needed. "
            "Extract it with that site."
        )
    if not set(features.layers) <= set(store.layers):
        raise UserError(
            f"The store {store.name} has the layers {layers_text(store.layers)}, "
            f"and {layers_text(features.layers)} are needed. Extract it with those layers."
        )


def token_counts(features: Features, store: Store) -> np.ndarray:
    """How many tokens of each exchange are read. An exchange with none is refused."""
    return Corpus([store], features).lengths


def check_store(probes: Sequence[Probe], store: Store) -> None:
    """Refuse a store on which any of the probes would not get its true score."""
    for features in dict.fromkeys(probe.features for probe in probes):
        readers = [probe for probe in probes if probe.features == features]
        for model in {probe.model for probe in readers}:
            check_features(features, store, model)
        if store.rank is None:
            continue
        frame = frame_of(store, features)
        for probe in readers:
            if not frame.holds(probe.weight):
                raise UserError(_too_narrow(probe, store))


def _too_narrow(probe: Probe, store: Store) -> str:
    could_be_narrow = probe.rank is not None and probe.rank > (store.rank or 0)
    wider = f"with --rank {probe.rank}" if could_be_narrow else "without --rank"
    return (
        f"The store {store.name} keeps {store.rank} directions of each layer, and the probe {probe.name} reads others, "
        f"so its scores there would be wrong. Extract the data {wider}, or fit the probe with --rank {store.rank}."
    )
