"""PSF convolution, from the brightness along rays to the fitted pixels."""

import numpy as np

from pymc_lensing.ops._numba.jit import Floats, Ints, jit_internal, kernel
from pymc_lensing.ops._numba.simd import NARROW, load, store
from pymc_lensing.ops.kernel_op import KernelOp


@jit_internal
def _correlate_valid_region(image: Floats, psf: Floats) -> Floats:
    """Return the correlation at the offsets where `psf` lies wholly inside `image`.

    Rows are flattened, so the last ``psf.shape[1] - 1`` columns wrap, and callers ignore them.
    """
    height, width = psf.shape
    out = np.empty((image.shape[0] - height + 1, image.shape[1]))
    source, target = image.reshape(-1), out.reshape(-1)
    for start in range(0, len(target), NARROW):
        total = psf[0, 0] * load(source, start)
        for j in range(height):
            for k in range(0 if j else 1, width):  # `total` already includes psf[0, 0]
                total += psf[j, k] * load(source, start + j * image.shape[1] + k)
        store(target, start, total)
    return out


@jit_internal
def _correlate_image(image: Floats, psf: Floats) -> Floats:
    """Correlate in two one-dimensional passes if `psf` is separable, and otherwise directly."""
    height, width = psf.shape
    peak = psf[height // 2, width // 2]
    column, row = np.empty((1, height)), np.empty((1, width))
    for j in range(height):
        for k in range(width):
            column[0, j], row[0, k] = psf[j, width // 2], psf[height // 2, k] / peak
            if not abs(column[0, j] * row[0, k] - psf[j, k]) < 1e-14 * abs(peak):
                return _correlate_valid_region(image, psf)
    return _correlate_valid_region(_correlate_valid_region(image, row), column.reshape(height, 1))


@kernel
def _blur(values: Floats, ray_indices: Ints, pixels: Ints, psf: Floats, per_pixel: int) -> Floats:
    """Average the rays of each pixel, and convolve with the PSF.

        image[y, x] = the mean of `values` over the rays of pixel ray_indices[y, x],
        out[i] = sum over j, k of psf[a - 1 - j, b - 1 - k] image[y + j, x + k],

    with (y, x) = pixels[:, i] in the second line.

    Differentiable with respect to `values`.

    Parameters
    ----------
    values : tensor (n,)
        Surface brightness along each ray, in image units. A pixel's rays are consecutive.
    ray_indices : integer tensor (h, w)
        Covers the fitted pixels and a margin of half the PSF. Holds -1 where a pixel is not
        traced, and otherwise the index i for which its rays start at ``i * per_pixel``.
    pixels : integer tensor (2, p)
        The row and column of each fitted pixel, with the origin inside that margin.
    psf : tensor (a, b)
        The dimensionless PSF, with odd sides, at the image's pixel scale. It is not renormalised.
    per_pixel : integer scalar
        The number of rays in each pixel.

    Returns
    -------
    tensor (p,)
        The value of each fitted pixel, in image units.
    """
    padded_sums, image = np.empty(len(values) // per_pixel + 1), np.empty(ray_indices.shape)
    padded_sums[0] = 0.0  # for the pixels that are not traced
    sums = padded_sums[1:]
    if per_pixel == 4:  # the default, with a constant stride so that it vectorises
        for i in range(len(sums)):
            first = np.uint64(4 * i)
            left, right = values[first], values[first + np.uint64(1)]
            left += values[first + np.uint64(2)]
            sums[i] = left + right + values[first + np.uint64(3)]
    else:
        for i in range(len(sums)):
            sums[i] = values[i * per_pixel : (i + 1) * per_pixel].sum()
    flat_image, flat_indices = image.reshape(-1), ray_indices.reshape(-1)
    for i in range(len(flat_indices)):
        flat_image[i] = padded_sums[np.uint64(flat_indices[i] + 1)] / per_pixel
    blurred = _correlate_image(image, psf[::-1, ::-1].copy())
    out = np.empty(pixels.shape[1])
    for i in range(len(out)):
        out[i] = blurred[np.uint64(pixels[0, i]), np.uint64(pixels[1, i])]
    return out


@kernel
def _blur_adjoint(
    values: Floats, ray_indices: Ints, pixels: Ints, psf: Floats, per_pixel: int, cotangent: Floats
) -> Floats:
    pad_y, pad_x = psf.shape[0] - 1, psf.shape[1] - 1
    padded = np.zeros((ray_indices.shape[0] + pad_y, ray_indices.shape[1] + pad_x))
    for i in range(len(cotangent)):
        padded[pixels[0, i] + pad_y, pixels[1, i] + pad_x] = cotangent[i] / per_pixel
    grad_image, grad_values = _correlate_image(padded, psf), np.zeros(len(values))
    for y in range(ray_indices.shape[0]):
        for x in range(ray_indices.shape[1]):
            if ray_indices[y, x] >= 0:
                first = np.uint64(ray_indices[y, x] * per_pixel)
                for ray in range(first, first + np.uint64(per_pixel)):
                    grad_values[ray] = grad_image[y, x]
    return grad_values


blur = KernelOp(_blur, "(n),i(h,w),i(2,p),(a,b),i()->(p)", _blur_adjoint, wrt=1)
