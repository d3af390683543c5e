"""A job's rows through Ray Data. The driver still reads the input and alone writes the output."""

from __future__ import annotations

import importlib.util
import logging
import os
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from batchspec.requests.image_files import ImageFile
from batchspec.stats import Stats

from .answers import Answerer
from .errors import JobError, first_line
from .local_ray import local_cluster
from .records import InputRow, Record

if TYPE_CHECKING:
    from ray.data import Dataset

# A task's last rows leave its batch part empty, and a worker that dies loses its task.
_BATCHES_PER_TASK = 16
_BYTES_PER_TASK = 2**29  # of images
_COUNTERS = [name for name in vars(Stats()) if name.startswith("num_")]


class _Outcome(NamedTuple):
    """What a worker made of one task."""

    records: list[Record]
    stats: Stats
    warnings: set[str]  # for the driver to show, once for all the workers


class Worker:
    """Answers pickled lists of rows. It gives for each a pickled `_Outcome`, or the job's error."""

    def __init__(self, load: Callable[[], Answerer]) -> None:
        self._load = load
        self._answerer: Answerer | None = None

    def __call__(self, batch: Mapping[str, Iterable[bytes]]) -> dict[str, list[bytes]]:
        return {"outcome": [pickle.dumps(self._answer(pickle.loads(rows))) for rows in batch["rows"]]}

    def _answer(self, rows: list[InputRow]) -> _Outcome | JobError:
        records: list[Record] = []
        with warnings.catch_warnings(record=True) as caught:
            try:
                # Loaded here, since an error in the constructor reaches the driver only as a traceback.
                self._answerer = self._answerer or self._load()
            except JobError as error:
                return error
            self._answerer.answer(rows, records.append)
        return _Outcome(records, self._answerer.decoder.stats, {str(each.message) for each in caught})


class Cluster:
    """Answers rows as an `Answerer` does, with one in each worker."""

    def __init__(self, load: Callable[[], Answerer], options: dict[str, Any], workers: int | None) -> None:
        import ray

        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        self._load = load
        self._task_size = _BATCHES_PER_TASK * options.get("batch_size", 8)
        self._workers, self._resources = _plan_workers(ray.nodes(), workers, options.get("device"))
        self.stats = Stats()  # of the tasks that have ended

    def answer(self, rows: Iterator[InputRow], emit: Callable[[Record], None], num_rows: int | None) -> None:
        """Calls `emit` once for each row, as its task ends."""
        import pyarrow
        import ray

        size = min(self._task_size, -(-num_rows // self._workers)) if num_rows else self._task_size
        # The object store holds the rows, and spills them to disk, so workers need not see the input file.
        blocks, has_files = [], False
        while chunk := _take(rows, size):
            blocks.append(ray.put(pyarrow.table({"rows": [pickle.dumps(chunk)]})))
            has_files |= any(isinstance(image.source, str) for row in chunk for image in row.images)
        if not blocks:
            return
        dataset = ray.data.from_arrow_refs(blocks)
        dataset = (_with_files(dataset) if has_files else dataset).map_batches(
            Worker,
            fn_constructor_args=(self._load,),
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(size=min(self._workers, len(blocks))),
            **self._resources,
        )
        for records, stats, messages in _outcomes(dataset):
            for message in sorted(messages):
                warnings.warn(message, stacklevel=1)
            for record in records:
                emit(record)
            for name in _COUNTERS:
                vars(self.stats)[name] += getattr(stats, name)


def _take(rows: Iterator[InputRow], most: int) -> list[InputRow]:
    """Takes the rows of one task, which are fewer if their images are large."""
    taken, room = [], _BYTES_PER_TASK
    for row in islice(rows, most):
        taken.append(row)
        if (room := room - sum(map(_size, row.images))) < 0:
            break
    return taken


def _size(image: ImageFile) -> int:
    if isinstance(image.source, str):
        return os.path.getsize(image.source) if os.path.isfile(image.source) else 0
    return len(image.source) if isinstance(image.source, bytes) else 0


def _with_files(dataset: Dataset) -> Dataset:
    """Adds a stage that reads the rows' images on this node, as the workers come to need them."""
    import ray

    here, one = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}, ray.data.TaskPoolStrategy(size=1)
    return dataset.map_batches(_read_files, batch_size=1, compute=one, num_cpus=0, label_selector=here)


def _read_files(batch: Mapping[str, Iterable[bytes]]) -> dict[str, list[bytes]]:
    """Puts each image's bytes in place of its path. Where that fails, the worker finds the fault again."""
    (rows,) = map(pickle.loads, batch["rows"])
    for row in rows:
        for place, image in enumerate(row.images):
            with suppress(OSError):
                if isinstance(image.source, str) and 0 < _size(image) <= _BYTES_PER_TASK:
                    row.images[place] = replace(image, source=Path(image.source).read_bytes())
    return {"rows": [pickle.dumps(rows)]}


def _outcomes(dataset: Dataset) -> Iterator[_Outcome]:
    from ray.exceptions import RayError

    try:
        # Prefetching would hold a finished task's records back until the next one ends.
        for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
            for outcome in map(pickle.loads, batch["outcome"]):
                if isinstance(outcome, JobError):
                    raise outcome
                yield outcome
    except RayError as error:
        raise JobError(f"a Ray worker failed: {first_line(getattr(error, 'cause', error))}") from error


def _plan_workers(
    nodes: list[dict[str, Any]], workers: int | None, device: str | None
) -> tuple[int, dict[str, int]]:
    """Says how many workers to start, and what each reserves: a GPU, or else an even share of the cores."""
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


@contextmanager
def connect(
    address: str, load: Callable[[], Answerer], options: dict[str, Any], workers: int | None
) -> Iterator[Cluster]:
    """Joins the cluster at `address`, or starts one on this machine if that is "local"."""
    if not all(map(importlib.util.find_spec, ("ray", "pyarrow"))):
        raise JobError("--ray needs Ray Data: pip install 'batchspec[ray]'")
    if options.get("device") not in (None, "cpu", "cuda"):
        raise JobError("with --ray, --device is cpu or cuda, since Ray chooses each worker's GPU")
    if "://" in address:
        raise JobError("Ray Data does not run over Ray Client; start the job on a node, with --ray auto")
    with local_cluster(workers or 1) if address == "local" else _join(address):
        yield Cluster(load, options, workers)


@contextmanager
def _join(address: str) -> Iterator[None]:
    import ray

    try:
        ray.init(address=address, logging_level="error")
    except (ConnectionError, ValueError) as error:
        raise JobError(f"cannot join the Ray cluster at {address}: {first_line(error)}") from error
    try:
        yield
    finally:
        ray.shutdown()
