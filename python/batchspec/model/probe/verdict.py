"""Runs the probes in order, and decides a model's layout by them."""

import logging
from dataclasses import replace

from transformers import PreTrainedModel

from batchspec.errors import UnsupportedModelError
from batchspec.model.model import Model, ModelOptions
from batchspec.model.modes import autocast_dtypes
from batchspec.model.probe.attention import survey_attention
from batchspec.model.probe.audit import audit
from batchspec.model.probe.batch import check_batch
from batchspec.model.probe.refusal import refusing
from batchspec.model.probe.survey import survey
from specdec_kernels.backends import is_before_ampere, load, select

_log = logging.getLogger("batchspec")


def probe(module: PreTrainedModel, options: ModelOptions) -> Model:
    """The model in the ragged layout if that serves, or else in the aligned one. Raises if neither does."""
    name = type(module).__name__
    try:
        with refusing():
            model = Model(module, options, replace(survey(module), taps=options.taps))
        select(options.backend, "realign", model.facts.device)
        try:
            return _ragged(model)
        except UnsupportedModelError as error:
            reason = str(error)
        check_batch(replace(model, facts=replace(model.facts, why_not_ragged=reason)))
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{name} is not supported: {error}") from error
    if options.layout == "auto" and not options.exact:
        _log.warning("%s gets the aligned layout: %s", name, reason)
    return model.aligned(reason)


def _ragged(model: Model) -> Model:
    """The model with the facts of the ragged layout. Raises if that cannot serve, or would be slower."""
    options, device = model.options, model.facts.device
    if options.layout == "aligned":
        raise UnsupportedModelError("the aligned layout was asked for")
    if options.compile and options.needs_ragged and model.facts.states:
        raise UnsupportedModelError("layers with recurrent state are not compiled")
    if autocast_dtypes():
        raise UnsupportedModelError("under autocast its keys and values have different dtypes")
    if is_before_ampere(device) and not options.needs_ragged:
        raise UnsupportedModelError("below sm_80 the ragged attention kernel spills its registers")
    slow = select(options.compute_backend, "attention", device) is load("reference", "attention")
    if slow and options.backend == "auto" and not options.needs_ragged:
        raise UnsupportedModelError("its own attention is faster than the PyTorch reference")
    with refusing():
        model = replace(model, facts=survey_attention(model.facts, model.module))
    if options.exact:
        with refusing(only_its_own=True):
            audit(model.facts, model.module, options.compute_backend)
    check_batch(model)
    return model
