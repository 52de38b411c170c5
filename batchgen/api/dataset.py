"""`generate_dataset` runs a Hugging Face dataset as a job, and returns the results as a dataset."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from batchgen import __version__
from batchgen.api import generator
from batchgen.core.errors import Refused
from batchgen.core.options import Options
from batchgen.inputs import column_names
from batchgen.job import identity
from batchgen.job.definition import kept_columns, parse_arguments
from batchgen.model.hub import ModelFiles
from batchgen.outputs import disk
from batchgen.outputs.arrow_compat import cast
from batchgen.outputs.columns import input_names
from batchgen.outputs.reader import Output
from batchgen.outputs.store import writing

_BATCH_ROWS = 1000


def generate_dataset(
    dataset: datasets.Dataset,
    model: str | os.PathLike[str] | None = None,
    *,
    progress: bool | None = None,
    **options: Any,
) -> datasets.Dataset:
    """Return `dataset`, in its own order, with the output columns added.

    `options` are those of `batchgen.run`. Finished rows are saved as the job goes, so repeating the call
    resumes it, or returns at once. They are kept in the cache of `datasets`, unless `output` names a folder.
    """
    if not isinstance(dataset, datasets.Dataset):
        advice = "pass one split of it" if isinstance(dataset, dict) else "use Generator.apply"
        if isinstance(dataset, datasets.IterableDataset):
            advice = "use map with a MapStep"
        raise Refused(f"generate_dataset needs a Dataset, not a {type(dataset).__name__}: {advice}")
    if dataset.format["type"] == "custom":
        raise Refused(
            "generate_dataset reads the stored rows, and would ignore this dataset's transform: "
            "apply it with map, or drop it with with_format(None)"
        )
    if options.get("part") is not None:
        raise Refused("generate_dataset returns every row, so it cannot run a --part; use batchgen.run")
    options["model"] = model
    _, parsed = parse_arguments((), options)
    if parsed.job.update and not parsed.job.output:
        raise Refused("update needs output, the folder that holds the earlier results")
    cache = Path(datasets.config.HF_DATASETS_CACHE, "batchgen")
    with writing(cache):
        cache.mkdir(parents=True, exist_ok=True)
        with disk.unfinished(cache) as draft:
            key = _digest(_save(dataset, draft), parsed.job.output or _request(parsed))
            source = draft.replace(cache / f"dataset-{key}.arrow")
    options["output"] = parsed.job.output or cache / key
    try:
        output = Output.read(
            generator.run(source, progress=progress, image_folder=os.getcwd(), **options).output
        )
    except Refused:
        # The copy is as large as the dataset, and a call with corrected options makes another.
        if not disk.is_locked(Path(os.path.expanduser(options["output"]))):  # its holder reads this copy
            source.unlink(missing_ok=True)
        raise
    with writing(cache):
        source.unlink(missing_ok=True)
        return _in_order(output, _features(dataset, parsed, output.manifest.schema), cache, dataset.split)


def _save(dataset: datasets.Dataset, path: Path) -> str:
    """Write the rows as a job's input, and return their hash. A dataset's own fingerprint may be random."""
    schema = dataset.data.schema.remove_metadata()
    with pa.ipc.new_stream(str(path), schema) as writer:
        for table in dataset.with_format("arrow").iter(_BATCH_ROWS):
            writer.write_table(table.select(schema.names).combine_chunks())
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _request(options: Options) -> list[Any]:
    """Return everything but the rows that decides the results. It is part of the cache folder's name."""
    model = ModelFiles(options.engine.model, options.engine.revision).fingerprint()
    return [__version__, identity.request(options), options.job.limit, model]


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def _features(dataset: datasets.Dataset, options: Options, schema: pa.Schema) -> datasets.Features:
    """Return the output's features, restoring those that a shard stores as plain Arrow, such as images."""
    features, job = datasets.Features.from_arrow_schema(schema), options.job
    exploded = job.explode and column_names.match(job.explode, dataset.column_names)
    kept = kept_columns(dataset.column_names, job.keep, job.drop)
    if len(kept) != len(input_names(schema)):  # a batch file's ids are kept even if not asked for
        kept = input_names(schema)
    for name, renamed in zip(kept, input_names(schema), strict=True):
        feature = dataset.features.get(name, features[renamed])
        feature = getattr(feature, "feature", feature) if name == exploded else feature
        if datasets.Features({name: feature}).arrow_schema[0].type == schema.field(renamed).type:
            features[renamed] = feature
    return features


def _in_order(output: Output, features: datasets.Features, cache: Path, split: Any) -> datasets.Dataset:
    """Return the output in input order, as one memory-mapped file, so it may be larger than memory."""
    schema = features.arrow_schema
    key = _digest(output.manifest.created, output.shard_index.fingerprint(), repr(features))
    if not (path := cache / f"ordered-{key}.arrow").exists():
        with disk.unfinished(cache) as draft:
            with pa.ipc.new_stream(str(draft), schema) as writer:
                for table in output.in_order():
                    for batch in table.to_batches():
                        writer.write_batch(
                            pa.record_batch(list(map(cast, batch, schema.types)), schema=schema)
                        )
            disk.sync(draft)
            draft.replace(path)
    return datasets.Dataset.from_file(str(path), split=split)
