"""Moves models between train_moe and Hugging Face transformers, and writes them for llama.cpp."""

import argparse
import gc
import json
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import logging

from lib import hf_settings
from lib.architecture import MODEL_KEYS, Architecture, Model, convert, with_one_ffn
from lib.gguf_file import write_gguf
from lib.hf_families import IMPORTABLE, MAX_EXPERTS, family_for, from_config, to_config
from lib.hf_import import open_model, upcycle
from lib.hf_names import all_names, factor, parts
from lib.tensor_files import find_file, list_tensors, require_shapes, write_safetensors
from lib.token_table import stored_tokenizer, tokenizer_tensors
from lib.tokenizer_files import read_tokenizer_json
from lib.trainer_io import (
    CHECKPOINT,
    ToolError,
    new_output,
    note,
    positive,
    read_tensors,
    require_no_lfs_pointer,
    run_tool,
)

FORMAT_VERSION = "2"
FINE_TUNING = {"steps": 200, "batch": 2, "lr": 1e-4, "warmup": 10, "eval-batches": 8}
FINE_TUNING |= {"weight-decay": 0, "z-weight": 0}
FINE_TUNING_SEQ_LEN = 256


@contextmanager
def failing_as(message: str) -> Iterator[None]:
    """transformers and its libraries raise errors of many types, some no narrower than Exception."""
    try:
        yield
    except ToolError:
        raise
    except Exception as error:
        raise ToolError(f"{message}: {type(error).__name__}: {error}") from error


# ---- Export


def open_checkpoint(path: Path, metadata: dict[str, str]) -> Model:
    # A checkpoint names the options that change its output. Each must be in lib/architecture.py.
    if unknown := set(metadata.get("output_options", "").split(",")) - {"", *MODEL_KEYS}:
        raise ToolError(f"the checkpoint has --{min(unknown)}, which export does not know how to express")
    a = Architecture.from_metadata(metadata)
    if a.expert_type != "swiglu":
        raise ToolError(f"transformers and llama.cpp cannot express --expert-type {a.expert_type}")
    tensors = list_tensors(path / CHECKPOINT if path.is_dir() else path)
    weights = {name.removeprefix("param."): t for name, t in tensors.items() if name.startswith("param.")}
    biases = [weight for name, weight in weights.items() if name.endswith(".router_bias")]
    require_shapes(str(path), weights, replace(a, router_bias=bool(biases)).shapes(), "options call")

    def read(name: str) -> Tensor:
        weight = weights[name].read().float()
        if not np.isfinite(weight.numpy()).all():  # one pass, where PyTorch's takes several
            raise ToolError(f"{path}: param.{name} is not finite")
        return weight

    model = Model(replace(a, router_bias=any(bias.read().any() for bias in biases)), read)
    return with_one_ffn(model) if a.dense else model


def export_config(a: Architecture, settings: hf_settings.Settings) -> dict[str, Any]:
    """An imported model gets its own config back, but for the options that a fine-tune can change."""
    original = settings.get("original", {})
    context = hf_settings.context_length(settings, a.seq_len)
    model_type = family_for(a, original.get("model_type"))
    config = to_config(model_type, a) | settings["config"]
    config["max_position_embeddings"] = context
    if model_type == original.get("model_type"):
        del config["head_dim"]
        config = original | config
        if (config.get("sliding_window") or context) < context:  # it was trained with no window
            config |= {"sliding_window": None, "layer_types": None}
    # transformers 4 reads RoPE's settings from the top level, and 5 from rope_parameters.
    rope = {name: config[name] for name in ("rope_theta", "partial_rotary_factor") if name in config}
    config["rope_parameters"] = {"rope_type": "default", **rope}
    config |= {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]], "dtype": "float32"}
    AutoConfig.for_model(**config)  # the class has its own checks
    return config


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def export_folder(
    folder: Path, model: Model, tokenizer: Tokenizer | None, settings: hf_settings.Settings
) -> str:
    a = model.architecture
    config = export_config(a, settings)
    model_type = config["model_type"]
    weights = convert(model, partial(factor, config, a), partial(parts, model_type, all_names(model_type), a))
    folder.mkdir()
    write_safetensors(folder / "model.safetensors", weights, {}, {"format": "pt"})
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", settings["generation_config"])
    if tokenizer:
        write_json(folder / "tokenizer_config.json", settings["tokenizer_config"])
        (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
        if (padding := a.vocab_size - tokenizer.get_vocab_size()) > 0:
            note(f"note: unlike train_moe, transformers may draw the {padding} ids past the tokenizer's last")
    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]


def export_model(checkpoint: Path, out: Path, as_gguf: bool) -> None:
    tensors, metadata = read_tensors(checkpoint, ("tokenizer.",))
    if (found := metadata.get("format_version", "none")) not in ("1", FORMAT_VERSION):
        raise ToolError(
            f"{checkpoint}: expected a checkpoint of format version 1 or 2, found version {found}"
        )
    with failing_as(f"{checkpoint}: its tensors and metadata do not make a model"):
        model = open_checkpoint(checkpoint, metadata)
        tokenizer = stored_tokenizer(tensors, metadata)
        settings = hf_settings.for_export(tensors, tokenizer)
    if as_gguf:
        note(f"exported as llama.cpp's architecture {write_gguf(out, model, tokenizer, settings)}")
    else:
        note(f"exported as transformers' {export_folder(out, model, tokenizer, settings)}")
    if not tokenizer:
        note("note: this model was trained on bare ids, so it has no tokenizer to export")


# ---- Import


@contextmanager
def readable_copy(name: str) -> Iterator[str]:
    """Of a folder's small files, without the byte-order marks that editors add and transformers refuses."""
    with TemporaryDirectory() as copy:
        for path in sorted(Path(name).glob("*")):
            if path.suffix in (".json", ".jinja"):
                require_no_lfs_pointer(path)
                Path(copy, path.name).write_bytes(path.read_bytes().removeprefix(BOM_UTF8))
            else:
                Path(copy, path.name).symlink_to(path.absolute())
        yield copy if Path(name).is_dir() else name


def import_tokenizer(name: str, vocab_size: int) -> Tokenizer | None:
    if Path(name).is_dir() and not (Path(name) / "tokenizer.json").exists():
        note(f"note: {name} has no tokenizer.json, so the checkpoint will take and print token ids")
        return None
    tokenizer = read_tokenizer_json(name)
    if (count := max(tokenizer.get_vocab().values()) + 1) > vocab_size:
        raise ToolError(f"{name}: its tokenizer has {count} tokens, and its model only {vocab_size}")
    return tokenizer


def import_model(name: str, out: Path, experts: int | None, top_k: int) -> None:
    with readable_copy(name) as source, failing_as(f"{name}: transformers cannot load it"):
        original, _ = PreTrainedConfig.get_config_dict(source)
        if not original:
            raise ToolError(f"{name}: has no config.json")
        if (model_type := original.get("model_type")) not in IMPORTABLE:
            raise ToolError(f"model_type is {model_type}; only {', '.join(IMPORTABLE)} can be imported")
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        a = from_config(config)
        if experts and not a.dense:
            raise ToolError("--experts upcycles a dense model, and this one has experts already")
        tokenizer = import_tokenizer(name, config.vocab_size)
        wrapper = AutoTokenizer.from_pretrained(source, trust_remote_code=False) if tokenizer else None
        if find_file(source, "generation_config.json"):
            generation = GenerationConfig.from_pretrained(source)
        else:
            generation = GenerationConfig.from_model_config(config)
        model = open_model(name, config, a)
    if experts:
        model = upcycle(model, experts, top_k)
    settings = hf_settings.for_import(original, config, generation, wrapper)
    tensors = hf_settings.to_tensors(settings)
    if tokenizer:
        tensors |= tokenizer_tensors(tokenizer, hf_settings.stop_ids(settings, tokenizer))
    o = {"format_version": FORMAT_VERSION, "step": 0, **model.architecture.metadata(), **FINE_TUNING}
    o["seq-len"] = min(FINE_TUNING_SEQ_LEN, a.seq_len)
    o["tokenizer"] = "table" if tokenizer else "none"
    if out.suffix != ".safetensors":
        out.mkdir()
        out /= CHECKPOINT
    weights = convert(model, lambda _: 1, lambda name, weight: {f"param.{name}": weight})
    write_safetensors(out, weights, tensors, {key: str(value) for key, value in o.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    exporter = commands.add_parser("export", help="write a folder for transformers, or a file for llama.cpp")
    exporter.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="a file, or its run folder")
    exporter.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder, or a new .gguf file")
    importer = commands.add_parser("import", help="write a checkpoint for --init, eval and sample")
    importer.add_argument("model", metavar="MODEL", help="a folder, or a name on the hub")
    importer.add_argument("out", type=Path, metavar="OUT", help="a new folder, or a .safetensors file")
    importer.add_argument("--experts", type=positive, metavar="E", help="copy a dense FFN into E experts")
    importer.add_argument("--top-k", type=positive, metavar="K", help="with --experts; at least 2 (2)")
    args = parser.parse_args()
    upcycling = args.command == "import" and (args.experts or args.top_k)
    if upcycling and not 2 <= (args.top_k or 2) <= (args.experts or 0) <= MAX_EXPERTS:
        importer.error(f"upcycling needs 2 <= --top-k <= --experts <= {MAX_EXPERTS}")

    logging.set_verbosity_error()  # its reports on a bad model run to a page, and we name the cause ourselves
    logging.disable_progress_bar()
    with new_output(args.out) as out, failing_as(f"cannot {args.command} to {args.out}"):
        if args.command == "export":
            export_model(args.checkpoint, out, as_gguf=args.out.suffix.lower() == ".gguf")
        else:
            import_model(args.model, out, args.experts, args.top_k or 2)
    print(args.out)


if __name__ == "__main__":
    # The libraries' objects live to the end. Searching them for garbage, now and at exit, takes a second.
    gc.freeze()
    run_tool(main)
    gc.freeze()
