"""Tries guessed policies on a shrunken twin of a model, on the ranks that will run it.

The forward pass is all that needs comparing, since the gradients follow from it.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from meshwright import hf, policies
from meshwright.comm import Transport, gather_json
from meshwright.errors import CommunicationError
from meshwright.policies import Policy
from meshwright.policies.lookup import Part, find_parts
from meshwright.policies.table import joined
from meshwright.tensor_parallel.regions import TooFewHeadsError, divide

# Of a tensor's largest value. Rounding gives about 1e-6, and a wrong policy about 0.1.
_TOLERANCE = 2e-4
_RESULTS = "loss", "logits", "last_hidden_state"

Verdict = tuple[Policy, list[str]]  # the guesses that held, and why what they leave out is whole
_verdicts: dict[tuple[object, ...], Verdict] = {}


def confirm_guesses(part: Part, group: Transport) -> Verdict:
    """The same on all ranks. The policy's paths start from the part's model."""
    config: Any = part.model.config
    key = type(part.model), config.to_json_string(), config._attn_implementation, group.size
    if not all(gather_json(group, key in _verdicts)):
        gpus = [group.device.index] if group.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), torch.no_grad():
            _verdicts[key] = _judge(part, group)
    return _verdicts[key]


def _judge(part: Part, group: Transport) -> Verdict:
    name = type(part.model).__name__
    made: list[_Twin] = []
    if failure := _Lockstep(group).attempt(lambda: made.append(_Twin(part, group.device))):
        return Policy(), [f"no small {name} could be run to check a policy on ({failure})"]
    twin, confirmed = made[0], Policy()
    covered: set[str] = set()
    failures: dict[str, str] = {}  # by layer
    for guess in policies.guess_policies(twin.model, twin.modules):
        fitted = guess.fitted(twin.modules)
        names = {joined(each.at, name) for each in fitted.regions for name in each.names}
        names.update(fitted.vocabulary)
        if names & covered or not twin.exercises(fitted):
            continue
        lockstep = _Lockstep(group)
        if failure := lockstep.attempt(twin.compare, fitted, lockstep):
            for layer in sorted(names):
                failures.setdefault(layer, f"dividing {layer} failed on a small {name} ({failure})")
        else:
            confirmed += guess
            covered |= names
    return confirmed, [failure for layer, failure in failures.items() if layer not in covered]


class _Twin:
    """A small model with fresh weights, a batch, and what its modules made of that undivided."""

    def __init__(self, part: Part, device: torch.device) -> None:
        torch.default_generator.manual_seed(0)
        self.model = hf.shrunken(type(part.model), part.model.config).to(device).eval()
        self.modules = find_parts(self.model)[0].modules
        generator = torch.Generator().manual_seed(0)
        batch = hf.example_batch(self.model, generator, labels=True)
        if batch is None:
            raise ValueError("its inputs are not known")
        self._batch = tree_map_only(Tensor, lambda each: each.to(device), batch)
        self._expected = self._run(copy.deepcopy(self.model))

    def exercises(self, policy: Policy) -> bool:
        return any(path in self._expected for path in _exits(policy))

    def compare(self, policy: Policy, group: "_Lockstep") -> None:
        model = copy.deepcopy(self.model)
        plan = divide(model, policy, group)
        if not plan.splits:
            raise ValueError(plan.obstacles[0] if plan.obstacles else "it is too narrow")
        plan.apply()
        for parameter, split in plan.splits.items():
            parameter.data = split.take(parameter.data, group.rank)
        found = self._run(model)
        for name in (*_exits(policy), *_RESULTS):
            if (expected := self._expected.get(name)) is not None:
                finite = expected.isfinite()  # some models rule tokens out with -inf
                error = (found[name][finite] - expected[finite]).abs().max()
                if not error <= _TOLERANCE * expected[finite].abs().max():
                    raise ValueError(f"{name} is off by {float(error):.2g}")

    def _run(self, model: nn.Module) -> dict[str, Tensor]:
        """The model's results, and the last one of each module that returns a tensor."""
        results: dict[str, Any] = {}
        paths = {module: path for path, module in model.named_modules()}

        def record(module: nn.Module, args: object, result: object) -> None:
            if isinstance(result, Tensor):
                results[paths[module]] = result.clone()

        for module in paths:
            module.register_forward_hook(record)
        torch.default_generator.manual_seed(0)
        hf.control_caches(model)
        with hf.without_caches():
            outputs = model(**self._batch)
        if isinstance(outputs, Mapping):
            results |= {name: outputs[name] for name in _RESULTS if name in outputs}
        return results


def _exits(policy: Policy) -> list[str]:
    """The modules whose results are whole again."""
    return [
        *(
            joined(region.at, name)
            for region in policy.regions
            for name in (*region.rows, *region.gathered) or [""]
        ),
        *policy.vocabulary,
    ]


class _OutOfStepError(Exception):
    pass


class _Lockstep:
    """A group whose ranks tell each other of every call first. So when a wrong guess makes one
    of them fail, all stop there, and the transport is still of use."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.rank, self.size, self.device = transport.rank, transport.size, transport.device

    def attempt(self, action: Callable[..., None], *arguments: object) -> str | None:
        """The first failure on any rank."""
        try:
            try:
                action(*arguments)
            except (_OutOfStepError, CommunicationError, TooFewHeadsError):
                raise
            except Exception as error:
                first_line = str(error).partition("\n")[0]
                self._announce("the end", failure=f"{type(error).__name__}: {first_line}")
            self._announce("the end")
        except _OutOfStepError as stop:
            return str(stop)
        return None

    def all_reduce(self, tensor: Tensor) -> None:
        self._announce(f"a sum of {list(tensor.shape)}")
        self._transport.all_reduce(tensor)

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        self._announce(f"a gather of {list(input.shape)}")
        self._transport.all_gather(output, input)

    def reduce_scatter(self, output: Tensor, input: Tensor) -> None:
        self._announce(f"a scatter of {list(input.shape)}")
        self._transport.reduce_scatter(output, input)

    def _announce(self, call: str, failure: str | None = None) -> None:
        calls, failures = zip(*gather_json(self._transport, (call, failure)), strict=True)
        if any(failures) or len(set(calls)) > 1:
            raise _OutOfStepError(next(filter(None, failures), f"ranks came to {calls}"))
