"""The Pearson correlation that distinguishes cuts, pans, dissolves and wipes."""

import numpy as np

from facetrail_kernels.compilation import jit_cached


@jit_cached
def compute_correlation(first_values: np.ndarray, second_values: np.ndarray, min_contrast_ratio: float) -> float:
    """Return the Pearson correlation of `first_values` [D] and `second_values` [D].

    The result is 1 if one's standard deviation is at most `min_contrast_ratio` times the other's, as when it is
    constant: it then has too little contrast to show a difference. The sums have the arrays' float precision.
    """
    sample_count = len(first_values)
    first_sum = second_sum = first_square_sum = second_square_sum = product_sum = np.float32(0)
    for i in range(sample_count):
        first_sum += first_values[i]
        second_sum += second_values[i]
        first_square_sum += first_values[i] * first_values[i]
        second_square_sum += second_values[i] * second_values[i]
        product_sum += first_values[i] * second_values[i]
    # These are `sample_count` times the variances.
    first_scatter = first_square_sum - first_sum**2 / sample_count
    second_scatter = second_square_sum - second_sum**2 / sample_count
    max_scatter = max(first_scatter, second_scatter)
    if max_scatter > 0 and min(first_scatter, second_scatter) > min_contrast_ratio**2 * max_scatter:
        return (product_sum - first_sum * second_sum / sample_count) / np.sqrt(first_scatter * second_scatter)
    return 1.0
