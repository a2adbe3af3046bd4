"""Read from a pipeline's `__call__` how it calls `encode_prompt`, and what it names the results.

The two methods' defaults often differ, and the result is an unnamed tuple. `__call__` cannot be run to find
out, as it needs the transformer.
"""

import ast
import inspect
import textwrap
from dataclasses import dataclass
from typing import Any

LENGTH = "max_sequence_length"
# These arguments ask for one positive prompt, without a LoRA.
_FIXED = {
    "do_classifier_free_guidance": False,
    "num_images_per_prompt": 1,
    "num_videos_per_prompt": 1,
    "lora_scale": None,
}
_PER_BATCH = ("prompt", "batch_size", "device", "dtype")


class Unsupported(Exception):
    """Stored tensors might not give the same picture as the prompt. The message says why."""


@dataclass(frozen=True)
class PromptCall:
    """How a pipeline calls its `encode_prompt`."""

    arguments: dict[str, Any]  # every parameter of encode_prompt; those in _PER_BATCH are None
    results: list[str]  # the names that `__call__` gives to the tuple's entries
    stored: list[str]  # those that `__call__` also takes in place of the prompt

    @property
    def choices(self) -> dict[str, Any]:
        """The arguments that the result depends on."""
        return {
            name: value
            for name, value in self.arguments.items()
            if value is not None and name not in (*_FIXED, "image") and not _is_negative(name)
        }

    def __call__(
        self, pipe: Any, captions: list[str], device: Any, dtype: Any, **changes: Any
    ) -> dict[str, Any]:
        """Call `encode_prompt`, and return its results for the positive prompt by name."""
        batch = zip(_PER_BATCH, (list(captions), len(captions), device, dtype), strict=True)
        arguments = self.arguments | {name: value for name, value in batch if name in self.arguments}
        result = pipe.encode_prompt(**arguments | changes)
        named = zip(self.results, result if len(self.results) > 1 else [result], strict=True)
        return {name: value for name, value in named if not _is_negative(name)}


def read_call(pipeline_class: Any, *, is_tested: bool) -> PromptCall:
    """Read the source of `__call__`. If `is_tested`, it is known to change the prompt in no other way."""
    if not hasattr(pipeline_class, "encode_prompt"):
        raise Unsupported("it has no encode_prompt")
    method = ast.parse(textwrap.dedent(inspect.getsource(pipeline_class.__call__)))
    defaults = _defaults(pipeline_class.__call__)
    statements = [
        node
        for node in ast.walk(method)
        if isinstance(node, ast.Assign)
        and _method_called(node.value) == "encode_prompt"
        and not all(map(_is_negative, _targets(node)))
    ]
    if len(statements) != 1:
        raise Unsupported(f"its __call__ calls encode_prompt {len(statements)} times for the prompt")
    [statement] = statements
    assert isinstance(statement.value, ast.Call)
    arguments = _defaults(pipeline_class.encode_prompt)
    passed = dict(zip(arguments, statement.value.args, strict=False))
    passed |= {str(keyword.arg): keyword.value for keyword in statement.value.keywords}
    if "prompt" not in passed or ast.unparse(passed["prompt"]) != "prompt" or "prompt" not in defaults:
        raise Unsupported("its __call__ does not pass the prompt to encode_prompt")

    results = _targets(statement)
    stored = [name for name in results if name in defaults and not _is_negative(name)]
    if not stored:
        raise Unsupported("its __call__ does not take encode_prompt's results under their names")
    changed = set() if is_tested else _assigned_before(method, statement) - set(stored)
    if not is_tested and ("prompt" in changed or _prompt_goes_elsewhere(method)):
        raise Unsupported("its __call__ rewrites the prompt, or has another use for it")

    for name, node in passed.items():
        source = ast.unparse(node).removeprefix("self.")  # as in clip_skip=self.clip_skip
        if name in _FIXED or name in _PER_BATCH or _is_negative(name):
            continue
        if isinstance(node, ast.Constant):
            arguments[name] = node.value
        elif source in defaults and source not in changed:
            arguments[name] = defaults[source]
        elif not (is_tested and name == "image"):  # It is None, unless the caller gives one.
            raise Unsupported(f"its __call__ computes encode_prompt's {name} as it runs")
    arguments |= {name: value for name, value in _FIXED.items() if name in arguments}
    arguments |= {name: None for name in _PER_BATCH if name in arguments}
    return PromptCall(arguments, results, stored)


def _is_negative(name: str) -> bool:
    return "negative" in name or "uncond" in name or name == "_"


def _defaults(method: Any) -> dict[str, Any]:
    _self, *parameters = inspect.signature(method).parameters.values()
    return {
        parameter.name: None if parameter.default is parameter.empty else parameter.default
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }


def _method_called(node: ast.AST) -> str:
    name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    return name.removeprefix("self.") if name.startswith("self.") else ""


def _targets(statement: ast.Assign) -> list[str]:
    target = statement.targets[0]
    return [ast.unparse(name) for name in (target.elts if isinstance(target, ast.Tuple) else [target])]


def _assigned_before(method: ast.AST, statement: ast.Assign) -> set[str]:
    return {
        node.id
        for node in ast.walk(method)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.lineno < statement.lineno
    }


def _prompt_goes_elsewhere(method: ast.AST) -> bool:
    return any(
        ast.unparse(argument) == "prompt"
        for node in ast.walk(method)
        if isinstance(node, ast.Call) and _method_called(node) not in ("", "check_inputs", "encode_prompt")
        for argument in (*node.args, *(keyword.value for keyword in node.keywords))
    )
