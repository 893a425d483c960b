"""The `nnslim analyze` command."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from nnslim.cli import layer_grouping
from nnslim.cli.command import Command
from nnslim.cli.output import print_line, print_table
from nnslim.config.options import AnalyzeOptions
from nnslim.errors import format_names

if TYPE_CHECKING:
    from nnslim.api.analyze import Analysis, LayerReport

LayerGroups = dict[str, list["LayerReport"]]  # the layers of each table row, by its label
MAX_NOTES = 6
MAX_LISTED_NAMES = 4


def show_report(result: "Analysis", verbose: bool = False) -> None:
    """Print the model's layers, their constraints and their sensitivity. `verbose` disables grouping."""
    print_line(f"{result.params:,} parameters, {result.multiply_adds:,} multiply-adds per sample", "bold")
    for heading, shapes in (("Inputs", result.inputs), ("Outputs", result.outputs)):
        limit = len(shapes) if verbose else MAX_LISTED_NAMES
        print_line(f"{heading}: {format_names(layer_grouping.format_shapes(shapes, limit), limit)}")
    groups = _group_layers(result.layers, verbose)
    print_line()
    _show_layers(groups, verbose)
    print_line()
    notes = [*_describe_constraints(groups, verbose), *_describe_couplings(groups)]
    show_all = verbose or len(result.layers) <= layer_grouping.MAX_UNGROUPED_COUNT
    shown_notes = notes if show_all else notes[:MAX_NOTES]
    for note in shown_notes:
        print_line(note)
    for layer in result.layers:
        if layer.ranking and layer.name in groups:
            print_line(f'Units of layer "{layer.name}", most important first: {format_names(layer.ranking, 10)}.')
    if len(groups) < len(result.layers) or len(shown_notes) < len(notes):
        print_line("--layer takes these globs. --verbose lists every layer.", "dim")
    print_line()
    if result.score:
        _show_sensitivity(result, result.score.metric, show_all)
    _show_max_reductions(result)


def _group_layers(layers: "list[LayerReport]", verbose: bool) -> LayerGroups:
    if verbose:
        return {layer.name: [layer] for layer in layers}
    layer_by_name = {layer.name: layer for layer in layers}
    groups = layer_grouping.merge_smallest_groups(
        layer_grouping.group_by_glob(list(layer_by_name)),
        lambda name: layer_by_name[name].params_share + layer_by_name[name].multiply_adds_share,
    )
    return {label: [layer_by_name[name] for name in names] for label, names in groups.items()}


def _show_layers(groups: LayerGroups, verbose: bool) -> None:
    show_count = any(len(layers) > 1 for layers in groups.values())

    def format_row(label: str, layers: "list[LayerReport]") -> list[str]:
        first = layers[0]
        show_alias = first.alias and len(layers) == 1 and (verbose or not show_count)
        has_one_kind = len({layer.kind for layer in layers}) == 1
        cells = [f"{label} ({first.alias})" if show_alias else label, first.kind if has_one_kind else ""]
        if show_count:
            cells.append(str(len(layers)))
        cells.append(layer_grouping.format_range(layer.units for layer in layers))
        cells.append(f"{sum(layer.params_share for layer in layers):.1%}")
        cells.append(f"{sum(layer.multiply_adds_share for layer in layers):.1%}")
        if verbose:
            cells.append("{:.2f}-{:.2f}".format(*first.importance) if first.importance else "")
        cells.append(_format_prunable(layers))
        return cells

    headings = ["layer", "kind"]
    if show_count:
        headings.append("count")
    headings += ["units", "params", "mul-adds"]
    if verbose:
        headings.append("importance")
    headings.append("prunable")
    print_table(headings, (format_row(label, layers) for label, layers in groups.items()), left_aligned_count=2)
    if verbose:
        print_line("importance: 10th and 90th percentile of the units' norms, divided by the median", "dim")


def _format_prunable(layers: "list[LayerReport]") -> str:
    default_count = sum(layer.prunable and not layer.caution for layer in layers)
    if default_count == len(layers):
        return "yes"
    if default_count:
        return f"{default_count} of {len(layers)}"
    return "if named" if any(layer.prunable for layer in layers) else "no"


def _describe_constraints(groups: LayerGroups, verbose: bool) -> Iterator[str]:
    """Yield each reason that prevents pruning once, by descending fraction of the model that it affects."""
    affected: dict[tuple[str, str], LayerGroups] = {}
    for label, layers in groups.items():
        for layer in layers:
            if reason := layer.reason or layer.caution:
                status = "Not prunable" if layer.reason else "Pruned only when named"
                affected.setdefault((status, reason), {}).setdefault(label, []).append(layer)

    def sum_fractions(key: tuple[str, str]) -> float:
        return sum(
            layer.params_share + layer.multiply_adds_share for layers in affected[key].values() for layer in layers
        )

    for status, reason in sorted(affected, key=sum_fractions, reverse=True):
        names = [
            name for label, layers in affected[status, reason].items() for name in _list_labels(label, layers, groups)
        ]
        yield f"{status}: {_format_layer_names(names, len(names) if verbose else MAX_LISTED_NAMES)}, because {reason}."


def _format_layer_names(labels: list[str], limit: int = MAX_LISTED_NAMES) -> str:
    """Return a phrase such as `layers "0", "2"`. A bare name may be a number, which would read as a count."""
    noun = "layers" if len(labels) > 1 or "*" in labels[0] else "layer"
    quoted_labels = [f'"{label}"' for label in labels]
    return f"{noun} {format_names(quoted_labels, limit)}"


def _list_labels(label: str, subset: "list[LayerReport]", groups: LayerGroups) -> Iterable[str]:
    """Return `label` if `subset` is its entire group, else the names or globs of `subset`."""
    if len(subset) == len(groups[label]):
        return [label]
    return layer_grouping.group_by_glob([layer.name for layer in subset], max_ungrouped_count=2)


def _describe_couplings(groups: LayerGroups) -> Iterator[str]:
    """Yield one line for each set of groups that are pruned together."""
    label_by_name = {layer.name: label for label, layers in groups.items() for layer in layers}
    reported = set()
    for label, layers in groups.items():
        prunable_layers = [layer for layer in layers if layer.prunable and not layer.caution]
        if not prunable_layers:
            continue
        coupled_labels = dict.fromkeys(label_by_name[name] for layer in prunable_layers for name in layer.shrinks_with)
        label_set = frozenset([label, *coupled_labels])
        if label_set in reported or (coupled_labels and len(label_set) == 1):
            continue
        reported.add(label_set)
        coupled_labels.pop(label, None)
        if coupled_labels:
            yield f"Pruning {_format_layer_names([label])} also shrinks {_format_layer_names(list(coupled_labels))}."
        else:
            yield f"Pruning {_format_layer_names([label])} changes no other layer."


def _show_sensitivity(result: "Analysis", metric: str, show_all: bool) -> None:
    layers = [layer for layer in result.layers if show_all or layer.loss]
    ratios = sorted({ratio for layer in layers for ratio in layer.loss or ()})

    def format_row(layer: "LayerReport") -> tuple[str, ...]:
        drops = layer.loss or {}
        drop_cells = (f"{drops[ratio]:.2f}" if ratio in drops else "" for ratio in ratios)
        return layer.name, f"{layer.latency_share:.1%}", *drop_cells

    if layers:
        print_line(f"Fraction of latency, and {metric} drop in points when one layer is pruned", "bold")
        print_table(("layer", "time", *ratios), map(format_row, layers))
        print_line()
    for advice in result.advice[:3]:
        print_line(
            f'Prune layer "{advice.layer}" by {advice.cut:.0%}: '
            f"about {advice.latency_saved:.0%} less time, {advice.loss:.2f} points."
        )


def _show_max_reductions(result: "Analysis") -> None:
    for reduction in result.reach:
        print_line(
            f"--kind {reduction.kind} reaches {reduction.params_share:.0%} of the parameters and "
            f"{reduction.multiply_adds_share:.0%} of the multiply-adds."
        )
    other_kinds = [
        f"--kind {kind} ({count} {'blocks' if kind == 'blocks' else 'layers'})"
        for kind, count in result.other_kinds.items()
        if count
    ]
    if other_kinds:
        print_line(f"Also available: {format_names(other_kinds)}.")
    if result.needs_export:
        print_line("The model's own format allows little pruning, so write it as ONNX.")


def show_next_step(result: "Analysis", verbose: bool = False) -> None:
    """Print the suggested `prune` commands."""
    if result.with_data:
        if result.suggestion:
            print_line("With data, labelled or not, nnslim can prune more and measure the metric drop:")
        else:
            print_line("No pruning ratio is known to be safe without data. Pass typical samples, labelled or not:")
        print_line(f"  {result.with_data}", wrap=False)
    if result.estimated_loss is not None:
        print_line(
            f"Without data, the command below loses roughly {result.estimated_loss:.1f} points, "
            "estimated from synthetic samples."
        )
    if result.suggestion:
        print_line(f"Try: {result.suggestion}", wrap=False)
    elif not result.with_data:
        print_line("No layer is prunable, for the reasons above.")


COMMAND = Command(
    name="analyze",
    options=AnalyzeOptions,
    help="Show the layers, which can be pruned and why the rest cannot, and a command to try.",
    example="nnslim analyze model.onnx",
    show_result=show_next_step,
    saves_recent_model=True,
    supports_verbose=True,
    show_preview=show_report,
)
