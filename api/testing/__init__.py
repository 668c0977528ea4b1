"""The test suite that every executor is held to, built-in or plugin. It needs no test framework.

```python
@pytest.mark.parametrize("name", sferic.testing.CASES)
def test_against_eager(name):
    sferic.testing.check(my_executor, name)
```
"""

from sferic.testing.case import Case, Draw
from sferic.testing.cases import CASES
from sferic.testing.running import Outcome, check

__all__ = ["CASES", "Case", "Draw", "Outcome", "check"]
