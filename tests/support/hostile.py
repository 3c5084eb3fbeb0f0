"""Operands of a @ b.T that are hard for a shared-exponent integer product.

Each kind takes Gaussian a and b, which it may overwrite, and a strength. Weak ones are harmless
and strong ones are obvious; a guard is most likely to be wrong in between.
"""

import torch

STRENGTHS = [3, 8, 20, 50, 120, 300, 800, 2000, 7000, 3e4, 1e6]


def undone_feature_scales(a, b, strength):
    scales = strength ** (torch.rand(a.shape[1]) - 0.5)
    return a * scales, b / scales


def outlier_features(a, b, strength):
    a[:, 5::97] *= strength
    b[:, 5::97] /= strength
    return a, b


def ignored_spike(a, b, strength):
    a[:, 3], b[:, 3] = strength, 0
    return a, b


def spike_in_one_row(a, b, strength):
    a[len(a) // 2, 3], b[:, 3] = 8 * strength, 0
    return a, b


def spike_ignored_by_one_column(a, b, strength):
    a[:, 3], b[-1, 3] = 8 * strength, 0
    return a, b


def spike_among_equal_values(a, b, strength):
    """Every residual of a row is the same, so plain rounding errors add up."""
    return ignored_spike((1 + torch.rand(len(a), 1)).expand_as(a).clone(), b.abs(), strength)


def spike_among_identical_values(a, b, strength):
    return ignored_spike(torch.full_like(a, 1.37), torch.full_like(b, 0.73), strength)


def spike_among_periodic_values(a, b, strength):
    """Square waves of many periods, one of which might beat against a dither."""
    position = torch.arange(a.shape[1])

    def waves(count):
        return 1.0 - 2 * (position // (1 + torch.arange(count)[:, None] % 32) % 2)

    return ignored_spike(1.37 * waves(len(a)), waves(len(b)), strength)


def identical_rows(a, b, strength):
    return ignored_spike(a[:1].expand_as(a).clone(), b, strength)


def identical_rows_and_columns(a, b, strength):
    """One error, repeated in every output: nothing averages out."""
    return ignored_spike(a[:1].expand_as(a).clone(), b[:1].expand_as(b).clone(), strength)


def nearly_orthogonal(a, b, strength):
    u, v = a[0], b[0]
    v = v - u * (u @ v) / (u @ u) + u / strength
    return a[:, :1] * u, b[:, :1] * v


def cancelled_offset(a, b, strength):
    return a + strength**0.5, b - b.mean(1, keepdim=True)


def selection_of_small_values(a, b, strength):
    a[:, 1::2] /= strength
    chosen = 1 + 2 * torch.randint(a.shape[1] // 2, (len(b),))
    return a, torch.eye(a.shape[1])[chosen]


def one_small_value_selected_by_all(a, b, strength):
    a[:, 7] = 1.37 / strength
    b.zero_()[:, 7] = 1
    return a, b


def heavy_tails(a, b, strength):
    return a * strength ** torch.randn_like(a).mul(0.3), b * strength ** torch.rand_like(b)


def sparse(a, b, strength):
    a, b = heavy_tails(a, b, strength)
    return a * (torch.rand_like(a) < 0.02), b * (torch.rand_like(b) < 0.02)


def uneven_rows(a, b, strength):
    a, b = a * strength ** -torch.rand(len(a), 1), b * strength ** -torch.rand(len(b), 1)
    a[1], b[2] = 0, 0
    return a, b


def small_row_with_a_spike(a, b, strength):
    """The bad row is invisible in the norm of its neighbours."""
    a, b = spike_in_one_row(a, b, strength)
    a[len(a) // 2] /= 100 * strength
    return a, b


def large_row_with_a_spike(a, b, strength):
    """The bad row is nearly all of the result's norm."""
    a, b = spike_in_one_row(a, b, strength)
    a[len(a) // 2] *= 1000
    return a, b


def uneven_halves(a, b, strength):
    half = a.shape[1] // 2
    a[:, :half] *= strength
    b[:, half:] *= strength
    return a, b


def gram_matrix(a, b, strength):
    a = a * strength ** torch.rand(a.shape[1])
    return a, a[torch.arange(len(b)) % len(a)]


KINDS = [
    undone_feature_scales,
    outlier_features,
    ignored_spike,
    spike_in_one_row,
    spike_ignored_by_one_column,
    spike_among_equal_values,
    spike_among_identical_values,
    spike_among_periodic_values,
    identical_rows,
    identical_rows_and_columns,
    nearly_orthogonal,
    cancelled_offset,
    selection_of_small_values,
    one_small_value_selected_by_all,
    heavy_tails,
    sparse,
    uneven_rows,
    small_row_with_a_spike,
    large_row_with_a_spike,
    uneven_halves,
    gram_matrix,
]


def operands(kind, strength, rows, depth, columns, mirrored=False):
    """a [rows, depth] and b [columns, depth]; `mirrored` gives b the part that a has."""
    if mirrored:
        return operands(kind, strength, columns, depth, rows)[::-1]
    return kind(torch.randn(rows, depth), torch.randn(columns, depth), strength)
