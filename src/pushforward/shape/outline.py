"""Where in the image the cell lies, and a first guess at its surface."""

import numpy as np
from scipy import ndimage

from pushforward.arrays import Array
from pushforward.shape.lattice import Lattice


def footprint(points: Array) -> float:
    """Roughly the area that points cover, whatever a few strays do."""
    low, high = np.quantile(points, [0.05, 0.95], axis=0)
    return float(np.prod(high - low))


def width_of(points: Array) -> float:
    """That of a cylinder whose spots have this spread across their principal axis."""
    return float(np.sqrt(8 * max(np.linalg.eigvalsh(np.cov(points.T, bias=True))[0], 0)))


def inflate(lattice: Lattice, points: Array, tracks: int) -> Array:
    """Coefficients of F for the roundest body with the outline of the points.

    At depth d within the outline F = d (2w − d), where w is the greatest depth. That is exact for
    spheres and for capsules.
    """
    nodes, pixel = lattice.nodes(6), lattice.spacing / 6
    place = ((points - nodes[0, 0]) / pixel).T
    counts = lattice.cell_sums(points, np.ones(len(points)), 6)
    gap = max(np.sqrt(footprint(points) / tracks) / pixel, 1.0)
    density = ndimage.gaussian_filter(counts, max(gap / 2, 1), mode="constant")
    usual = np.median(ndimage.map_coordinates(density, place, order=1))
    # Grow the outline over chance gaps between tracks, and then shrink it back onto the points.
    edt, pad = ndimage.distance_transform_edt, int(3 * gap) + 2
    inside = ndimage.binary_fill_holes(
        edt(np.pad(density <= 0.12 * usual, pad, constant_values=True)) < 3 * gap
    )
    depth = pixel * np.where(inside, edt(inside) - 0.5, 0.5 - edt(~inside))[pad:-pad, pad:-pad]
    at_points = ndimage.map_coordinates(depth, place, order=1, mode="nearest")
    depth -= np.quantile(at_points[at_points > 2 * gap * pixel], 0.05)
    squared = depth * (2 * depth.max() - depth)
    return lattice.smooth(nodes.reshape(-1, 2), squared.ravel(), 1e-7)
