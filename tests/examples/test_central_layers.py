"""Each example's central layer, compared with a reference implementation in plain loops."""

import math
from importlib import import_module
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from seqlab.layout import Layout

from helpers import use_example

IMAGE_SIZES = st.integers(1, 10)
FEW_EXAMPLES = settings(max_examples=12)


def import_example(name):
    """Import the main module of the example `name`, and seed torch."""
    use_example(name)
    torch.manual_seed(0)
    return import_module(name)


def randomize_parameters(layer):
    """Convert `layer` to float64 with random parameters, so that no initial value of 0 or 1 hides an error."""
    for parameter in layer.double().parameters():
        parameter.detach().normal_(std=0.5)
    return layer


def list_positions(height, width):
    return list(product(range(height), range(width)))


def list_window_positions(row, column, height, width, window_size, shift=0):
    """Return the positions of a `height` × `width` grid that share a window with (`row`, `column`)."""
    positions = []
    for other_row, other_column in list_positions(height, width):
        is_same_window_row = (other_row - shift) // window_size == (row - shift) // window_size
        is_same_window_column = (other_column - shift) // window_size == (column - shift) // window_size
        if is_same_window_row and is_same_window_column:
            positions.append((other_row, other_column))
    return positions


def compute_attention(query, keys, values, bias=0):
    """Scaled dot-product attention of one (D,) `query` to (T, D) `keys` and `values`."""
    return (keys @ query / len(query) ** 0.5 + bias).softmax(dim=0) @ values


@FEW_EXAMPLES
@given(height=IMAGE_SIZES, width=IMAGE_SIZES, window_size=st.integers(2, 4), is_shifted=st.booleans())
def test_swin_attends_within_shifted_windows(height, width, window_size, is_shifted):
    shift = window_size // 2 if is_shifted else 0
    layer = randomize_parameters(import_example("swin").WindowAttention(4, 2, window_size, shift))
    if max(height, width) <= window_size:  # A single window is not shifted.
        shift = 0
    x = torch.randn(1, height, width, 4).double()
    q, k, v = layer.query_key_value(x[0]).unflatten(-1, (3, 2, 2)).unbind(2)
    bias_table = layer.bias.weight.view(2 * window_size - 1, 2 * window_size - 1, 2)

    expected = torch.empty_like(q)
    for row, column, head in product(range(height), range(width), range(2)):
        rows, columns = torch.tensor(list_window_positions(row, column, height, width, window_size, shift)).T
        bias = bias_table[row - rows + window_size - 1, column - columns + window_size - 1, head]
        expected[row, column, head] = compute_attention(
            q[row, column, head], k[rows, columns, head], v[rows, columns, head], bias
        )
    assert_close(layer(x)[0], layer.output(expected.flatten(2)))


def test_restormer_attends_across_channels():
    layer = randomize_parameters(import_example("restormer").ChannelAttention(6, 2))
    x = torch.randn(2, 5, 7, 6).double()
    for image, actual in zip(x, layer(x), strict=True):
        q, k, v = layer.query_key_value(image[None])[0].permute(2, 0, 1).chunk(3)  # Each is (channels, H, W).
        expected_channels = []
        for channel in range(6):
            head = channel // 3
            head_channels = slice(3 * head, 3 * head + 3)
            cosines = F.cosine_similarity(q[channel].flatten()[None], k[head_channels].flatten(1))
            weights = (cosines * layer.temperature[head]).softmax(dim=0)
            expected_channels.append((weights[:, None, None] * v[head_channels]).sum(dim=0))
        assert_close(actual, layer.output(torch.stack(expected_channels, dim=-1)), atol=1e-5, rtol=1e-5)


def test_spatial_attention_attends_within_windows():
    layer = randomize_parameters(import_example("restormer").SpatialAttention(4, 1))
    x = torch.randn(1, 11, 9, 4).double()
    q, k, v = layer.query_key_value(x)[0].chunk(3, dim=-1)

    expected = torch.empty_like(q)
    for row, column in list_positions(11, 9):
        rows, columns = torch.tensor(list_window_positions(row, column, 11, 9, window_size=8)).T
        expected[row, column] = compute_attention(q[row, column], k[rows, columns], v[rows, columns])
    assert_close(layer(x)[0], layer.output(expected))


def aggregate_neighbours(layer, points, features, index, neighbour_count):
    """Return the output of the PointAttention `layer` for the point at `index` in one cloud."""
    indices_by_distance = sorted(range(len(points)), key=lambda other: math.dist(points[index], points[other]))
    neighbour_indices = indices_by_distance[:neighbour_count]
    positions = layer.position(points[index] - points[neighbour_indices])
    values = layer.value(features[neighbour_indices]) + positions
    if layer.aggregation == "max":
        return values.max(dim=0).values
    query = layer.query(features[index])
    keys = layer.key(features[neighbour_indices])
    if layer.aggregation == "scalar":
        return compute_attention(query, keys + positions, values)
    weights = layer.relation(query - keys + positions).exp()
    return (weights * values).sum(dim=0) / weights.sum(dim=0)


@pytest.mark.parametrize("aggregation", ["vector", "scalar", "max"])
def test_point_attention_aggregates_the_nearest_neighbours(aggregation):
    module = import_example("point_transformer")
    layer = randomize_parameters(module.PointAttention(4, 3, aggregation))
    points = torch.randn(2, 9, 3).double()
    features = torch.randn(2, 9, 4).double()
    actual = layer(features, *module.find_neighbours(points, points, 4))
    for cloud, index in product(range(2), range(9)):
        assert_close(actual[cloud, index], aggregate_neighbours(layer, points[cloud], features[cloud], index, 4))


def build_point_network():
    module = import_example("point_transformer")
    return module.PointTransformer(width=8, stages=3, neighbours=4, aggregation="vector").network(3)


def build_grid_cloud():
    """Return one cloud of 48 points on a grid, in which many distances are equal."""
    return torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0), torch.arange(3.0))[None]


@FEW_EXAMPLES
@given(order=st.permutations(range(48)))
def test_point_transformer_is_invariant_to_point_order(order):
    network = build_point_network()
    points = build_grid_cloud()
    assert torch.equal(network(points[:, order]), network(points))


def test_point_transformer_depends_on_the_coordinates():
    network = build_point_network()
    points = build_grid_cloud()
    assert not torch.allclose(network(points.flip(2)), network(points))


@FEW_EXAMPLES
@given(height=IMAGE_SIZES, width=IMAGE_SIZES, reach=st.integers(1, 3))
def test_local_attention_attends_to_visible_positions_within_reach(height, width, reach):
    layer = randomize_parameters(import_example("cross_modal").LocalAttention(4, reach))
    thermal, visible = torch.randn(2, 1, height, width, 4).double()
    q = layer.query(thermal)[0]
    k, v = F.pad(layer.key_value(visible)[0], (0, 0, reach, reach, reach, reach)).chunk(2, dim=-1)

    expected = torch.empty_like(q)
    for row, column in list_positions(height, width):
        window = np.s_[row : row + 2 * reach + 1, column : column + 2 * reach + 1]
        keys = k[window].flatten(0, 1)
        values = v[window].flatten(0, 1)
        expected[row, column] = compute_attention(q[row, column], keys, values, layer.bias)
    assert_close(layer(thermal, visible)[0], layer.output(expected))


def test_deformable_attention_interpolates_at_its_sampling_points():
    layer = randomize_parameters(import_example("cross_modal").DeformableAttention(4, 3))
    thermal, visible = 0.2 * torch.randn(2, 1, 5, 7, 4).double()
    offsets, weights = layer.predict_sampling_points(thermal, visible)
    values = layer.value(visible)[0]

    expected = torch.zeros_like(values)
    for row, column, point in product(range(5), range(7), range(3)):
        column_offset, row_offset = offsets[0, row, column, point].tolist()
        for value_row, value_column in list_positions(5, 7):
            row_weight = max(0, 1 - abs(row + row_offset - value_row))
            column_weight = max(0, 1 - abs(column + column_offset - value_column))
            weight = weights[0, row, column, point] * row_weight * column_weight
            expected[row, column] += weight * values[value_row, value_column]
    assert expected.any(dim=-1).sum() > 20, "Most queries must have a sampling point inside the image."
    assert_close(layer(thermal, visible)[0], layer.output(expected), atol=1e-5, rtol=1e-5)


def test_speech_stem_convolves_each_recording_separately():
    stem = import_example("speech").Stem(6)
    lengths = [7, 12, 1]
    frames = torch.randn(sum(lengths), 40)
    states, layout = stem(frames, Layout.of(torch.tensor(lengths)))
    for recording, actual in zip(frames.split(lengths), states.split(layout.lengths.tolist()), strict=True):
        expected = recording.T
        for layer, stride in [(stem.first.mix, 1), (stem.second.mix, 2)]:
            expected = F.gelu(F.conv1d(expected, layer.weight.view(6, 3, -1).mT, layer.bias, stride, padding=1))
        assert_close(actual, expected.T)


def test_log_mel_frames_follow_their_definition():
    use_example("speech")
    samples = np.random.default_rng(0).normal(size=900) + 9 * np.sin(np.arange(900))
    actual = import_module("sound").compute_log_mel(torch.tensor(samples).float())

    window = np.hanning(257)[:-1]
    padded_samples = np.pad(samples, 128, "reflect")
    frames = [window * padded_samples[start : start + 256] for start in range(0, 901, 160)]
    fourier_basis = np.exp(-2j * np.pi * np.outer(np.arange(256), np.arange(129)) / 256)
    power = np.abs(np.array(frames) @ fourier_basis) ** 2
    frequencies = np.arange(129) * 8000 / 256
    edges = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + 4000 / 700), 42) / 2595) - 1)
    filters = [np.interp(frequencies, edges[band : band + 3], [0, 1, 0]) for band in range(40)]
    log_mel = np.log10(power @ np.transpose(filters))
    log_mel = log_mel.clip(min=log_mel.max() - 5)
    assert actual.numpy() == pytest.approx(log_mel - log_mel.mean(axis=0), abs=1e-3)
