"""Which package of Python's standard library a function is from, when its variables are renamed."""

import ast
import random
import sysconfig
import tokenize
import zlib
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from lightning_robust.nuisance import CoordinateEstimator
from studies.matching.domains import Samples, Sets

PACKAGES = ("asyncio", "email", "importlib", "logging", "multiprocessing", "unittest", "urllib", "xml")
#: A function is a hashed bag of its variables' names, and one of all its other tokens.
BUCKETS, FEWEST_NODES = 512, 20


def tokens(function: ast.AST) -> tuple[set[str], set[str]]:
    """The names that can change without changing what the function does, and everything else."""
    nodes = list(ast.walk(function))
    variables = {node.arg for node in nodes if isinstance(node, ast.arg)}
    variables |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    others = {type(node).__name__ for node in nodes} | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return variables, others | ({node.id for node in nodes if isinstance(node, ast.Name)} - variables)


def encode(variables: Iterable[str], others: Iterable[str]) -> Tensor:
    bags = torch.zeros(2, BUCKETS)
    for bag, names in zip(bags, (variables, others), strict=True):
        bag[[zlib.crc32(name.encode()) % BUCKETS for name in names]] = 1
    return bags.flatten()


def read(root: Path) -> Sets:
    """`root` is relative to this Python's library. Each variable takes the name of one drawn from all functions."""
    functions, labels = [], []
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), root, package).rglob("*.py")):
            if path.parent.name.startswith("test"):
                continue
            with tokenize.open(path) as file:
                nodes = ast.walk(ast.parse(file.read()))
            found = [n for n in nodes if isinstance(n, ast.FunctionDef) and len(list(ast.walk(n))) >= FEWEST_NODES]
            functions += map(tokens, found)
            labels += [label] * len(found)
    names, draw = [name for variables, _ in functions for name in sorted(variables)], random.Random(0)
    clean = torch.stack([encode(*function) for function in functions])
    renamed = torch.stack([encode(draw.choices(names, k=len(own)), others) for own, others in functions])
    # Equal bags fall on the same side.
    bags = clean.unique(dim=0, return_inverse=True)[1]
    part, targets = torch.bucketize(torch.rand(len(bags))[bags], torch.tensor([0.6, 0.75])), torch.tensor(labels)
    train, val, test = (Samples(clean[part == at], targets[part == at], renamed[part == at]) for at in range(3))
    return train, val, test


class Tokens(CoordinateEstimator):
    """The variances of the variables' bag, or, as a control, of the other tokens'."""

    def __init__(self, *, variables: bool = True) -> None:
        super().__init__(range(BUCKETS) if variables else range(BUCKETS, 2 * BUCKETS), diagonal=True)
