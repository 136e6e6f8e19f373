"""The functions of `keras.ops`, and the layers for text and categories."""

from typing import Any

import numpy as np
from expressions import Expression, Functions, Preprocessing
from numpy.typing import NDArray

from recorder import K

RANDOM = np.random.default_rng(0)


def floats(*shape: int) -> NDArray[Any]:
    return RANDOM.normal(size=shape).astype("float32")


def each(text: str, *others: Expression) -> list[Expression]:
    """Expressions that read the same in both languages, parted by semicolons."""
    return [Expression(part.strip()) for part in text.split(";")] + list(others)


LARGEST = 2**31 - 1

FUNCTIONS = [
    Functions(
        "ops_elementwise",
        {
            "x": floats(4, 5) * 2,
            "y": floats(5),
            "tiny": np.array([1e-9, -3e-6, 2e-4, 0.49, -0.51], "float32"),
            "odd": np.array([np.nan, np.inf, -np.inf, 0, -1, 2.5], "float32"),
            "whole": np.array([[7], [-7], [0], [LARGEST], [-LARGEST], [16777217], [2000000011]], "int32"),
            "divisors": np.array([1, 2, -3, 7, 46341, -16777217, LARGEST], "int32"),
        },
        each(
            """log1p(abs(x)); log1p(tiny) / tiny; log1p(odd); expm1(x); expm1(tiny) / tiny; expm1(odd);
            log2(abs(x)); log10(abs(x)); rsqrt(abs(x)); reciprocal(x); negative(x); ceil(x); trunc(x); erf(x);
            tan(x / 4); sinh(x); sinh(tiny) / tiny; cosh(x); arcsin(x / 6); arccos(x / 6); arctan(x);
            arctan(odd); arctanh(x / 6); arctan2(x, y); arctan2(y * 0, x); isnan(odd); isinf(odd); isfinite(odd);
            nan_to_num(odd, 3.0, 4.0, 5.0); isclose(odd, odd + 1e-7); logaddexp(x * 50, y); logaddexp(odd, odd);
            divide_no_nan(x, floor(y)); x % y; x % 1.5; mod(y, x); floor_divide(x, y); whole % divisors;
            floor_divide(whole, divisors); whole % 10; logical_and(x > 0, y > 0); logical_or(x > 0, floor(y));
            logical_xor(x > 0, y > 0); logical_not(floor(x)); power(abs(x), y); greater_equal(x, y);
            hard_silu(x * 2); gelu(x, True); zeros_like(whole); ones_like(x > 0); full_like(x, 2.5)""",
            Expression("gelu(x, False)", "gelu(x)"),
        ),
    ),
    Functions(
        "ops_arranging",
        {"x": floats(4, 6, 5), "v": floats(3), "counts": np.array([2, 0, 1, 3], "int32")},
        each(
            """split(x, 2); split(x, 3, 1); split(x, [1, 4], -1); unstack(x, None, 1); repeat(x, 2);
            repeat(x, 3, 1);
            repeat(x, counts, 0); roll(x, 7); roll(x, -2, 1); roll(x, [1, 13], [0, -1]); swapaxes(x, 0, -1);
            moveaxis(x, 0, -1); diff(x); diff(x, 2, 0); tril(x); tril(x, -2); triu(x, 1); triu(x > 0);
            tri(3, 5, 1);
            diag(v); diag(v, -2); diag(x[0], 1); diagonal(x, -1, 2, 0); meshgrid(v, x[0][0]);
            pad(x, [[0, 0], [2, 3], [4, 1]], "reflect"); pad(x, [[9, 0], [0, 0], [1, 7]], "reflect");
            pad(x, [[1, 6], [0, 2], [0, 0]], "symmetric")""",
            Expression("x[:, ::2]", "x.slice(1, 0, (), 2)"),
            Expression("x[:, :, 1:-1:3]", "x.slice(-1, 1, -1, 3)"),
            Expression("x[::-1]", "x.slice(0, (), (), -1)"),
            Expression("x[:, 4:0:-3]", "x.slice(1, 4, 0, -3)"),
            Expression("x[:, -2:-100:-2]", "x.slice(1, -2, -100, -2)"),
        ),
    ),
    Functions(
        "ops_products",
        {"x": floats(3, 4, 4), "y": floats(3, 4, 5), "m": floats(5, 4), "v": floats(4), "one": floats(1, 4, 5)},
        each(
            """einsum("bij,bjk->bik", x, y); einsum("bij,kj->bik", x, m); einsum("bji,bjk->kib", x, y);
            einsum("bii->bi", x); einsum("bii", x); einsum("ijk->kj", x); einsum("...j,j", x, v);
            einsum("...ij,...jk->...ik", x, one); einsum("bij,bjk,kl->l", x, y, m); einsum("bij,bij->b", x, x);
            einsum("bij,k->jk", x, v); einsum("bij, bik -> bijk", x, y); einsum("Aab,cb", x, m); dot(x, v);
            dot(x, y);
            tensordot(x, x[0]); tensordot(x, y, [[0, 2], [0, 1]]); outer(x[0], v); trace(x, 1, 1, 2); norm(x[0]);
            norm(x, None, -1); norm(x, 1, 0, True); norm(x, inf, 1); norm(x, 3, 2); norm(x, "fro", [1, 2]);
            norm(x[1], 1); norm(x, -inf, [0, 2]); normalize(x); normalize(x, 1, 1); prod(x, 0); prod(x, [0, 2]);
            prod(floor(x) * x, -1); prod(x[0]); cumprod(x, 1); logsumexp(x * 100, 1); logsumexp(x);
            count_nonzero(floor(x), 1); median(x, 0); median(x); quantile(x, 0.3, [1, 2])""",
            Expression("prod(x, 1, True)", "prod(x, 1, #{ keepdims: true })"),
        ),
    ),
    Functions(
        "ops_indexing",
        {
            "x": floats(5, 6),
            "picks": np.array([[0, 5], [2, 2], [-1, 1], [3, 4], [1, 0]], "int32"),
            "ids": np.array([2, 0, 2, 4, 0], "int32"),
            "places": np.array([[0, 5], [4, 1], [2, 2]], "int32"),
            "edges": np.array([-1, -0.5, 0, 0, 1], "float32"),
        },
        each(
            """take_along_axis(x, picks, 1); take_along_axis(x, expand_dims(ids, 1), 0); take_along_axis(x, ids);
            top_k(x, 3); top_k(floor(x), 6); segment_sum(x, ids, 5); segment_sum(x, ids - 1, 7); bincount(ids);
            bincount(abs(picks), None, 8); multi_hot(abs(picks), 7); searchsorted(edges, floor(x[0]));
            searchsorted(edges, floor(x[0]), "right"); digitize(x, edges);
            scatter_update(x, places, take(x[1], arange(3)))""",
            Expression("scatter(places, x[0, :3], [5, 6])", "scatter(places, x[0][..3], [5, 6])"),
        ),
    ),
    Functions(
        "ops_images",
        {"x": floats(2, 8, 6, 3), "kernel": floats(3, 2, 3, 3)},
        each(
            """extract_patches(x, 2); extract_patches(x, [3, 4]); extract_patches(x, 3, 2, 1, "same");
            extract_patches(x, [2, 3], 1, [3, 1]); extract_patches(x, [3, 4], None, 1, "same");
            extract_patches(x[0], 2, [3, 1]); conv(x, kernel); conv(x, kernel, [2, 3], "same");
            conv(x[0], kernel[0], 2); conv_transpose(x, kernel, 2, "same"); max_pool(x, 2, 2);
            average_pool(x[0], 3, 2, "same"); resize(x, [11, 9]); resize(x[0], [12, 12], "nearest")"""
        ),
    ),
]

REVIEWS = [
    "The film was good, and the music was GOOD!",
    "A dull film;\tdull, dull... and too long.",
    "It's not the worst film of the year",
    "Café ÉTÉ naïve  film",
    "the end",
]
NEW_REVIEWS = [
    "the film was dull",
    "  Unheard-of words, ÉTÉ: it's a film and a half of the year",
    "good good end",
    "?",
]
COLOURS = [["red"], ["green"], ["red"], ["blue"], ["teal"], ["green"], ["red"], ["n/a"]]

PREPROCESSING = [
    Preprocessing(
        "text_vectorization",
        NEW_REVIEWS,
        REVIEWS,
        [
            K.TextVectorization(),
            K.TextVectorization(8, output_sequence_length=6),
            K.TextVectorization(standardize="lower", ngrams=2),
            K.TextVectorization(20, standardize=None, split="character", output_sequence_length=12),
            K.TextVectorization(standardize="strip_punctuation", ngrams=(3, 1), output_mode="multi_hot"),
            K.TextVectorization(30, output_mode="count", pad_to_max_tokens=True),
            K.TextVectorization(12, output_mode="tf_idf"),
            K.TextVectorization(vocabulary=["film", "the", "good"], output_sequence_length=5),
            K.TextVectorization(vocabulary=["film", "good"], idf_weights=[0.5, 2.0], output_mode="tf_idf"),
        ],
    ),
    Preprocessing(
        "string_lookup",
        [["green"], ["mauve"], ["red"], ["n/a"]],
        COLOURS,
        [
            K.StringLookup(),
            K.StringLookup(4, mask_token="n/a", oov_token="?"),
            K.StringLookup(output_mode="one_hot"),
            K.StringLookup(8, mask_token="n/a", output_mode="multi_hot", pad_to_max_tokens=True),
            K.StringLookup(vocabulary=["red", "n/a", "mauve", "green"], num_oov_indices=0),
            K.StringLookup(vocabulary=["[UNK]", "red"]),
        ],
    ),
    Preprocessing(
        "integer_lookup",
        [[12, 0, 36, 36], [-5, 1138, 20000001, 20000002], [7, 8, 9, 12]],
        [[12, 36, 36, 0], [1138, 42, 36, 12], [20000001, -5, 0, 0]],
        [
            K.IntegerLookup(),
            K.IntegerLookup(6, 3, 0),
            K.IntegerLookup(mask_token=0, output_mode="count"),
            K.IntegerLookup(output_mode="tf_idf"),
            K.IntegerLookup(4, output_mode="one_hot"),
            K.IntegerLookup(vocabulary=list(range(100, 112)), invert=True),
        ],
    ),
    Preprocessing(
        "category_encoding",
        [[0, 3, 3], [2, 1, 0]],
        None,
        [K.CategoryEncoding(5, mode) for mode in ("one_hot", "multi_hot", "count")],
    ),
    Preprocessing(
        "discretization",
        [[value / 8] for value in range(-24, 24)],
        [[round(float(value), 3)] for value in floats(257)],
        [
            K.Discretization(bin_boundaries=[-1.0, 0.0, 0.125, 2.0]),
            K.Discretization(num_bins=4),
            K.Discretization(num_bins=20, epsilon=0.001, output_mode="one_hot"),
            K.Discretization(num_bins=7, epsilon=0.1, output_mode="multi_hot"),
        ],
    ),
]

CASES: list[Functions | Preprocessing] = [*FUNCTIONS, *PREPROCESSING]
