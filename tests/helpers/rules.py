"""Overrides of the search rules of a kind."""

from dataclasses import replace

from nnslim.transforms.registry import TRANSFORMS


def set_kind_rules(monkeypatch, kind, **rules):
    transform = next(transform for transform in TRANSFORMS if kind in transform.kinds)
    monkeypatch.setattr(type(transform), "kinds", {**transform.kinds, kind: replace(transform.kinds[kind], **rules)})
