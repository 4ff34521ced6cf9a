"""Checks every causal language model of transformers at pp=2 and at tp=2, and writes the table.

    python -m tools.support_table                 # all of them, into docs/models.md
    python -m tools.support_table --only Llama    # those whose names match; prints only

Each is shrunk, and trained for two steps on two CPU ranks beside one plain process. The exit
status is 1 if any differs, crashes or hangs: what does not work must be refused.
"""

import gc
import re
import sys
import textwrap
import warnings
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import transformers
import tyro
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from meshwright import Strategy, UnsupportedError, hf
from meshwright.processes import LOOPBACK
from meshwright.testing import MismatchError, RankPool, cases, verification
from meshwright.testing.parity import Case, plain_backward

PAGE = Path(__file__).resolve().parents[1] / "docs/models.md"
HEADING = "## Causal language models"
LAYOUTS = {"pp": Strategy(pp=2), "tp": Strategy(tp=2), "dp": Strategy(zero=2)}

# Where a config has these, they are set. The balancing loss is what a pipeline most easily loses.
SWITCHED_ON = "is_decoder", "output_router_logits"
# Some default configs lack settings that every published checkpoint has.
_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
MISSING_SETTINGS: dict[str, dict[str, Any]] = {
    "CohereCompassForCausalLM": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [24, 20, 20],
            }
        }
    },
    "DbrxForCausalLM": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 8}},
    "DeepseekV2ForCausalLM": _EXPERTS,
    "Dots1ForCausalLM": _EXPERTS,
    "HunYuanDenseV1ForCausalLM": {"head_dim": 128},
    "HunYuanMoEV1ForCausalLM": {"head_dim": 128, "num_experts": 8, "moe_topk": 2},
    "Lfm2MoeForCausalLM": {"layer_types": ["conv", "full_attention"] * 16},
    "MinistralForCausalLM": {"head_dim": 128},
    "NemotronForCausalLM": {"num_key_value_heads": 8},
    "Qwen4ExpForCausalLM": {
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    },
    "XmodForCausalLM": {"default_language": "en_XX"},
}

Verdict = Literal["exact", "refused", "not shrunk", "wrong", "crashed"]
FAILURES = "wrong", "crashed"


@dataclass(frozen=True)
class Options:
    only: tuple[str, ...] = ()
    """Regular expressions for the names of classes."""

    layouts: tuple[Literal["pp", "tp", "dp"], ...] = ("pp", "tp")

    timeout: float = 120
    """Seconds after which one model in one layout counts as hanging."""


Outcome = tuple[Verdict, str]  # and the reason
Results = dict[str, dict[str, Outcome]]  # by class and layout


def main(options: Options) -> int:
    names = sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()), key=str.lower)
    names = [name for name in names if re.search("|".join(options.only), name, re.IGNORECASE)]
    if not names:
        sys.exit(f"No causal language model has a name that matches {' or '.join(options.only)}.")
    results = sweep(names, options)
    section = describe(results, options.layouts)
    if options.only or options.layouts != Options.layouts:
        print(section)
    else:
        PAGE.write_text(PAGE.read_text().partition(HEADING)[0] + section)
    verdicts = (verdict for row in results.values() for verdict, _ in row.values())
    return int(any(verdict in FAILURES for verdict in verdicts))


def sweep(names: list[str], options: Options) -> Results:
    results: Results = defaultdict(dict)
    transformers.PreTrainedModel  # noqa: B018  Ranks are forked with what is imported here.
    pool = RankPool(2, timeout=options.timeout)
    try:
        for name in names:
            for layout in options.layouts:
                if pool.closed:  # by a failure, after which the ranks may be out of step
                    pool = RankPool(2, timeout=options.timeout)
                results[name][layout] = verdict, reason = _attempt(pool, name, layout)
                print(f"{name} {layout}: {verdict} {reason}".rstrip(), file=sys.stderr, flush=True)
    finally:
        pool.close()
    return results


def _attempt(pool: RankPool, name: str, layout: str) -> Outcome:
    try:
        first, second = pool.run(_check, name=name, layout=layout)
    except MismatchError as error:
        return "wrong", str(error)
    except Exception as error:
        return "crashed", "\n".join([repr(error), *getattr(error, "__notes__", ())])
    if first[0] != second[0]:
        pool.close(grace=0)
        return "crashed", f"The ranks disagree: {first} and {second}."
    return first


def _check(rank: int, world_size: int, port: int, name: str, layout: str) -> Outcome:
    _prepare(rank, world_size, port)
    case = _case(name)
    if isinstance(case, str):
        return "not shrunk", case
    try:
        verification.compare_in_fp32(case, LAYOUTS[layout])
    except UnsupportedError as error:
        return "refused", str(error)
    return "exact", ""


@cache
def _prepare(rank: int, world_size: int, port: int) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    verification.launch_on_cpus(rank=rank, world_size=world_size, host=LOOPBACK, port=port)
    gc.freeze()  # or each full collection would go through all of torch and transformers


@lru_cache(maxsize=1)
def _case(name: str) -> Case | str:
    """The case, or why even one plain process cannot train the model at a small size."""
    try:
        model_class = getattr(transformers, name)
        config = model_class.config_class(**MISSING_SETTINGS.get(name, {}))
        for flag in SWITCHED_ON:
            if hasattr(config.get_text_config(), flag):
                setattr(config.get_text_config(), flag, True)
        case = cases.case_for(hf.shrunken(model_class, config))
        plain_backward(case.build(), case.microbatches(0, 0), case.plain_loss)
    except Exception as error:
        cause = error.__cause__ or error
        return f"{type(cause).__name__}: {cause}"
    return case


def describe(results: Results, layouts: tuple[str, ...]) -> str:
    versions = " and ".join(
        f"{name} {metadata.version(name)}" for name in ("transformers", "torch")
    )
    introduction = (
        f"`python -m tools.support_table` wrote this section, from {len(results)} classes of "
        f"{versions}. Names are given without `ForCausalLM`."
    )
    verdicts: tuple[Verdict, ...] = "exact", "refused", "not shrunk", *FAILURES
    counts = [
        [f"`{layout}=2`", *(str(len(_with(results, layout, each))) for each in verdicts)]
        for layout in layouts
    ]
    parts = [HEADING, _wrapped(introduction)]
    parts.append(_table(["Layout", *map(str.capitalize, verdicts)], counts))

    exact_in = defaultdict(list)
    for name, row in results.items():
        exact_in[" and ".join(f"`{key}`" for key in row if row[key][0] == "exact")].append(name)
    exact_in.pop("", None)
    for where in sorted(exact_in, key=len, reverse=True):
        parts += [f"### Exact under {where}", _wrapped(_listed(exact_in[where]))]
    for verdict in ("refused", *FAILURES):
        for layout in layouts:
            parts += _reasons(f"{verdict} under `{layout}`", _with(results, layout, verdict))
    parts += _reasons("not shrunk", _with(results, layouts[0], "not shrunk"))
    return "\n\n".join(parts) + "\n"


def _with(results: Results, layout: str, verdict: Verdict) -> dict[str, str]:
    return {name: row[layout][1] for name, row in results.items() if row[layout][0] == verdict}


def _reasons(title: str, reasons: dict[str, str]) -> list[str]:
    """A section with a row for each reason, which is the first sentence of an error."""
    models = defaultdict(list)
    for name, reason in reasons.items():
        general = " ".join(reason.replace(f"of {name}", "of the model").split())
        sentence = re.split(r"\.\s", general)[0]
        models[textwrap.shorten(sentence.rstrip("."), 240).replace("|", r"\|")].append(name)
    rows = [[_listed(names), reason] for reason, names in models.items()]
    return [f"### {title.capitalize()}", _table(["Models", "Reason"], rows)] if rows else []


def _listed(names: list[str]) -> str:
    return ", ".join(name.removesuffix("ForCausalLM") for name in names)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False)


def _table(header: list[str], rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([head, "|---" * len(header) + "|", *body])


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Options, description=__doc__)))
