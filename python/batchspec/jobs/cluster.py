"""A job's rows through Ray Data. The driver still reads the input and alone writes the output."""

from __future__ import annotations

import importlib.util
import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from . import models
from .answers import Answerer
from .errors import JobError
from .local_ray import local_cluster
from .output import Output, Record
from .progress import Tokens, report
from .rows import Row

if TYPE_CHECKING:
    from .job import Job

# A task's last rows leave its batch part empty, and a worker that dies loses its task.
_BATCHES_PER_TASK = 16


class Worker:
    """Takes pickled lists of rows. Gives for each its records and token counts, or the job's error."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._answerer: Answerer | None = None

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"outcome": [pickle.dumps(self._answer(pickle.loads(rows))) for rows in batch["rows"]]}

    def _answer(self, rows: list[Row]) -> tuple[list[Record], Tokens] | JobError:
        job = self._job
        try:
            # Loaded here, since an error in the constructor reaches the driver only as a traceback.
            self._answerer = self._answerer or Answerer(
                models.load(job.target, job.draft, job.options), job.settings, job.raw
            )
        except JobError as error:
            return error
        records: list[Record] = []
        self._answerer.answer(rows, records.append)
        return records, Tokens.of(self._answerer.decoder.stats)


def run_on_ray(
    job: Job,
    rows: Iterator[Row],
    output: Output,
    total: int | None,
    quiet: bool,
    address: str,
    workers: int | None,
) -> None:
    if not all(map(importlib.util.find_spec, ("ray", "pyarrow"))):
        raise JobError("--ray needs Ray Data: pip install 'batchspec[ray]'")
    if job.options.get("device") not in (None, "cpu", "cuda"):
        raise JobError("with --ray, --device is cpu or cuda, since Ray chooses each worker's GPU")
    # A worker's working directory need not be ours.
    job = replace(job, target=_absolute(job.target), draft=job.draft and _absolute(job.draft))
    with local_cluster(workers or 1) if address == "local" else _connection(address):
        import pyarrow
        import ray

        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)

        workers, resources = _share(ray.nodes(), workers, job.options.get("device"))
        size = _BATCHES_PER_TASK * job.options.get("batch_size", 8)
        if total is not None:
            size = min(size, -(-(total - output.num_rows) // workers))
        # The object store holds the rows, and spills them to disk, so workers need not see the input file.
        blocks = []
        while chunk := list(islice(rows, size)):
            blocks.append(ray.put(pyarrow.table({"rows": [pickle.dumps(chunk)]})))
        if not blocks:
            return
        dataset = ray.data.from_arrow_refs(blocks).map_batches(
            Worker,
            fn_constructor_args=(job,),
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(size=min(workers, len(blocks))),
            **resources,
        )
        tokens = Tokens()
        with report(output, total, lambda: tokens, quiet):
            for records, counts in _outcomes(dataset):
                for record in records:
                    output.write(record)
                tokens = Tokens(*map(sum, zip(tokens, counts, strict=True)))


def _outcomes(dataset: Any) -> Iterator[tuple[list[Record], Tokens]]:
    from ray.exceptions import RayError

    try:
        # Prefetching would hold a finished task's records back until the next one ends.
        for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
            for outcome in map(pickle.loads, batch["outcome"]):
                if isinstance(outcome, JobError):
                    raise outcome
                yield outcome
    except RayError as error:
        raise JobError(f"a Ray worker failed: {models.first_line(getattr(error, 'cause', error))}") from error


def _share(
    nodes: list[dict[str, Any]], workers: int | None, device: str | None
) -> tuple[int, dict[str, int]]:
    """How many workers to start, and what each reserves: a GPU, or else an even share of the cores."""
    resources = [node["Resources"] for node in nodes if node["Alive"]]
    gpus = int(sum(node.get("GPU", 0) for node in resources))
    if device == "cuda" or (gpus and device is None):
        if (workers or 1) > gpus:
            raise JobError(f"the cluster has {gpus} GPUs, and each worker needs one")
        return workers or gpus, {"num_gpus": 1}
    cores = [int(node["CPU"]) for node in resources if node.get("CPU")]
    workers = workers or max(1, len(cores))
    for share in range(max(cores, default=0), 0, -1):
        if sum(count // share for count in cores) >= workers:
            return workers, {"num_cpus": share}
    raise JobError(f"the cluster has {sum(cores)} cores, and each worker needs one")


def _absolute(name: str) -> str:
    return os.path.abspath(name) if name != "ngram" and os.path.isdir(name) else name


@contextmanager
def _connection(address: str) -> Iterator[None]:
    import ray

    if "://" in address:
        raise JobError("Ray Data does not run over Ray Client; start the job on a node, with --ray auto")
    try:
        ray.init(address=address, logging_level="error")
    except (ConnectionError, ValueError) as error:
        raise JobError(f"cannot join the Ray cluster at {address}: {models.first_line(error)}") from error
    try:
        yield
    finally:
        ray.shutdown()
