"""The result of `seqlab inspect`: the captured tensors, and the HTML page that shows them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import jinja2
import torch
from matplotlib.figure import Figure
from torch import Tensor

from seqlab.data.base import Data
from seqlab.errors import SeqlabError
from seqlab.inspection.capture import CapturedTensors, capturing
from seqlab.inspection.example import Attribution, InspectionExample, compute_attribution
from seqlab.inspection.figures import Array, Labels, draw_attention_heads, draw_heatmap
from seqlab.tasks.base import Task
from seqlab.utils.files import stage_output_directory, write_text
from seqlab.utils.plotting import encode_png_data_url, find_fonts, save_figure, use_figure_style

_PAGE_FILE_NAME = "inspect.html"


@dataclass
class _PageFigure:
    file_stem: str
    figure: Figure
    caption: str


@dataclass(kw_only=True)
class Inspection(CapturedTensors):
    """The attention weights, position encodings and attribution of one example, which is `subject`."""

    subject: InspectionExample
    attribution: Attribution | None = None
    predictions: dict[str, Path] = field(default_factory=dict)  # The run's prediction files, by file name.
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, task: Task, data: Data, user_input: str | Path | None, index: int, attribute: bool) -> Self:
        """Inspect `task` on `user_input`, a text or an image path, or on validation example `index` if that is None.

        With `attribute`, also compute the attribution.
        """
        create_example = getattr(task, "inspection_subject", None)
        if create_example is None:
            if not list(task.parameters()):
                raise SeqlabError("This model has no attention or gradients to inspect.")
            raise SeqlabError(f"To inspect {type(task).__name__}, give it the method `inspection_subject`.")
        with torch.no_grad():
            example = create_example(data, user_input, index)
            with capturing(task) as captured:
                example.scores(torch.ones(1, len(example.inputs), device=task.device))
        inspection = cls(subject=example, **vars(captured))
        if attribute:
            if find_spec("captum") is None:
                inspection.notes.append("Attribution needs captum. Install it with: pip install captum")
            else:
                inspection.attribution = compute_attribution(example)
        if not captured.self_attention and not captured.cross_attention:
            inspection.notes.append("This model has no attention.")
        return inspection

    @property
    def focus(self) -> Tensor | None:
        """The mean attention weight (S,) of each input step, or None if the model has no attention.

        The queries are the decoder's positions, or without cross-attention the positions that the task's head reads.
        """
        if self.alignment is not None:
            return self.alignment.mean(dim=0)
        if not self.self_attention:
            return None
        weights = torch.cat(list(self.self_attention.values()))  # (layers * H, S, S)
        return weights[:, self.subject.read].mean(dim=(0, 1))

    def write(self, output_directory: Path | str) -> Path:
        """Write the page and its figures, as PNG and PDF, into `output_directory`. Return the page's path.

        Raise `SeqlabError` if that would replace a file that seqlab did not write.
        """
        with stage_output_directory(Path(output_directory)) as staging_directory:
            self.overwrite(staging_directory)
        return Path(output_directory, _PAGE_FILE_NAME)

    def overwrite(self, output_directory: Path) -> Path:
        """Like `write`, but replace any existing files in `output_directory`."""
        images = []
        with use_figure_style(self._select_fonts()):
            for entry in self._draw_figures():
                png_path = output_directory / f"{entry.file_stem}.png"
                save_figure(entry.figure, png_path)
                save_figure(entry.figure, png_path.with_suffix(".pdf"))
                width_inches = entry.figure.get_figwidth()
                images.append(
                    {"data_url": encode_png_data_url(png_path), "width_inches": width_inches, "caption": entry.caption}
                )

        environment = jinja2.Environment(loader=jinja2.PackageLoader("seqlab.inspection"), autoescape=True)
        template = environment.get_template("inspect.html.jinja")
        page_path = output_directory / _PAGE_FILE_NAME
        write_text(page_path, template.render(summary=self.subject.summary, notes=self.notes, images=images))
        return page_path

    def save_alignment(self, path: Path) -> None:
        """Save the alignment heatmap to `path`. Write nothing if the model has no cross-attention."""
        with use_figure_style(self._select_fonts()):
            for entry in self._draw_alignment():
                save_figure(entry.figure, path)

    def _select_fonts(self) -> list[str]:
        """Return font families that cover the labels, and add a note if no installed font has some character."""
        labels = [*self.subject.inputs, *self.subject.outputs, *self.subject.prediction_labels]
        font_families, missing_characters = find_fonts("".join(labels))
        if missing_characters:
            note = (
                f"No installed font has {missing_characters[:5]}, so some labels show as boxes. For Chinese, Japanese "
                "and Korean, install Noto Sans CJK (Debian: fonts-noto-cjk); for other scripts, Noto Sans "
                "(fonts-noto-core)."
            )
            if note not in self.notes:
                self.notes.append(note)
        return font_families

    def _draw_figures(self) -> Iterator[_PageFigure]:
        """Yield the figures that apply to this model and example, in page order."""
        yield from self._draw_alignment()
        yield from self._draw_input_importance()
        yield from self._draw_predictions()
        yield from self._draw_attention_heads()
        yield from self._draw_position_encodings()

    def _draw_alignment(self) -> Iterator[_PageFigure]:
        if self.alignment is None:
            return
        row_labels: Labels = None
        column_labels: Labels = None
        if self.subject.overlay is None:
            row_labels = self.subject.outputs
            column_labels = self.subject.inputs
        figure = draw_heatmap(self.alignment.float().cpu().numpy(), row_labels, column_labels, ("output", "source"))
        yield _PageFigure("alignment", figure, "Where each output step attends, as a mean over all layers and heads.")

    def _draw_input_importance(self) -> Iterator[_PageFigure]:
        """Draw the attribution as a heatmap for text. For other inputs, draw it and the attention over the input."""
        example = self.subject
        attribution_caption = ""
        if self.attribution is not None:
            attribution_caption = (
                f"Integrated gradients: each input's share in {example.score_description}. "
                f"The shares miss their true sum by {self.attribution.error:.1%}."
            )

        if example.overlay is not None:
            step_values = {}
            attention_caption = ""
            if self.focus is not None:
                step_values["attention"] = self.focus.numpy()
                attention_caption = "Attention is the mean over all layers and heads. "
            if self.attribution is not None:
                step_values["attribution"] = self.attribution.values[0].numpy()
            file_stem, draw_overlay = example.overlay
            yield _PageFigure(file_stem, draw_overlay(step_values), attention_caption + attribution_caption)
        elif self.attribution is not None:
            values = self.attribution.values.numpy()
            figure = draw_heatmap(values, example.outputs, example.inputs, ("output", "input"), signed=True)
            yield _PageFigure("attribution", figure, attribution_caption)

    def _draw_predictions(self) -> Iterator[_PageFigure]:
        for file_stem, prediction_file_name, draw_file, caption in self.subject.prediction_figures:
            if prediction_file_name in self.predictions:
                yield _PageFigure(file_stem, draw_file(self.predictions[prediction_file_name]), caption)

    def _draw_attention_heads(self) -> Iterator[_PageFigure]:
        for group_name, weights_by_layer in self._group_attention_layers().items():
            row_labels, column_labels = self._get_attention_labels(group_name)
            figure = draw_attention_heads(weights_by_layer, row_labels, column_labels)
            caption = f"Each head of {group_name}. A row is a query and sums to 1; each panel has its own scale."
            yield _PageFigure(group_name, figure, caption)

    def _group_attention_layers(self) -> dict[str, dict[str, Array]]:
        """Group the attention weights by their name without the layer index, such as `encoder.self_attention`."""
        weights_by_name = dict(self.self_attention)
        cross_attention_head_count = sum(map(len, self.cross_attention.values()))
        if cross_attention_head_count > 1:  # A single head equals the alignment, which has its own figure.
            weights_by_name.update(self.cross_attention)

        groups = defaultdict[str, dict[str, Array]](dict)
        for name, weights in weights_by_name.items():
            match = re.search(r"layers\.(?P<index>\d+)\.", name)
            if match is None:
                groups[name]["layer 0"] = weights.numpy()
            else:
                group_name = name.replace(match.group(), "")
                groups[group_name][f"layer {match['index']}"] = weights.numpy()
        return groups

    def _get_attention_labels(self, group_name: str) -> tuple[Labels, Labels]:
        """Return the query labels and the key labels of the attention layers in `group_name`."""
        example = self.subject
        if example.overlay is not None:
            return None, None
        if not group_name.startswith("decoder"):
            return example.inputs, example.inputs
        # A decoder position is labelled with its predicted token as a query, and with its input token as a key.
        if "self" in group_name:
            return example.outputs, ["<s>", *example.outputs[:-1]]
        return example.outputs, example.inputs

    def _draw_position_encodings(self) -> Iterator[_PageFigure]:
        for name, encoding in self.positions.items():
            figure = draw_heatmap(encoding.T.numpy(), None, None, ("feature", "position"), signed=True)
            if name == "rotary":
                caption = "What the rotation makes of a head's vector of ones, at each position."
            else:
                caption = f"What {name} adds, at each position."
            yield _PageFigure(name, figure, caption)
