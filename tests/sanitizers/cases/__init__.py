"""What the sanitizers run for each library, in SUBJECT.py and any SUBJECT_PART.py.

Each file has one or both of these:

- `cases()` yields a name, which starts with "SUBJECT-", and a `crf_torch.selfcheck.Workload`.
  Together a subject's cases must launch each of its kernels. Put large blocks last, since
  ThreadSanitizer's barriers slow down with every new fiber.
- `TESTS` lists test files and folders, or glob patterns, from the repository's root.
  AddressSanitizer runs those of their tests that take a backend.
"""

import pkgutil
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]


def _modules(subject):
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    chosen = [name for name in names if name.partition("_")[0] == subject]
    return [import_module(f"{__name__}.{name}") for name in chosen]


def cases_of(subject):
    for module in _modules(subject):
        for name, workload in getattr(module, "cases", tuple)():
            if not name.startswith(f"{subject}-"):
                raise ValueError(f"{module.__name__}: {name!r} must start with '{subject}-'")
            yield name, workload


def tests_of(*subjects):
    """Their test paths, without any that lies in a folder of another."""
    paths = set()
    for module in (module for subject in subjects for module in _modules(subject)):
        for pattern in getattr(module, "TESTS", ()):
            if not (found := list(ROOT.glob(pattern))):
                raise ValueError(f"{module.__name__}: no test matches {pattern!r}")
            paths.update(found)
    return sorted(path for path in paths if paths.isdisjoint(path.parents))
