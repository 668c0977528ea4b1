"""Ask a selective checkpoint's policy which of the recorded ops backward is not to run again."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.utils import checkpoint

from sferic.frontends._torch.tensors import SELECTIVE_CONTEXTS
from sferic.ir._torch import DispatchMode


class SavePolicy(DispatchMode):
    """Enter it around one recorded op. The policy is asked about the ops inside that, as in eager."""

    def __init__(self, policy: Callable[..., Any]) -> None:
        super().__init__(self._ask)
        self.policy = policy
        self.keeps = False  # whether it has said to save some result, since it was last entered

    def __enter__(self) -> None:
        self.keeps = False
        super().__enter__()

    def _ask(self, overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        context: Any = checkpoint.SelectiveCheckpointContext(is_recompute=False)  # type: ignore[no-untyped-call,unused-ignore]
        result = context.op_output = overload(*args, **kwargs)
        if overload not in checkpoint.SAC_IGNORED_OPS:
            answer = self.policy(context, overload, *args, **kwargs)
            self.keeps |= answer is True or getattr(answer, "name", "").endswith("_SAVE")
        return result


def selective_policy(contexts: Sequence[Any]) -> SavePolicy | None:
    """The policy, if `create_selective_checkpoint_contexts` has made these."""
    return SavePolicy(contexts[0].policy_fn) if list(map(type, contexts)) == SELECTIVE_CONTEXTS else None
