"""The score of `fit_density` on a density whose integral is 1."""

import time

import numpy as np

import pushforward as pf


def scored(log_density, start, mean, std, log_evidence=0.0, axes=None, **options):
    """An answer is wrong if it is off and does not say that it is unsure.

    The true moments are of the parameters, or else along the columns of `axes`.
    """
    began = time.process_time()
    posterior = pf.fit_density(log_density, start, **options)
    seconds, figures = time.process_time() - began, posterior.diagnostics
    draws, error = posterior.sample(40_000), abs(posterior.log_evidence - log_evidence)
    draws = draws if axes is None else draws @ axes
    moments = np.r_[(draws.mean(axis=0) - mean) / std, draws.std(axis=0) / std - 1]
    moment_error = float(np.nanmax(np.abs(moments)))
    close = bool(error < 0.05 and moment_error < 0.1)
    unsure = figures["modes"] is not None and not figures["search_complete"]
    return {
        "wrong": not close and not unsure,
        "seconds": seconds,
        "evidence within 0.05": bool(error < 0.05),
        "off but unsure": not close and unsure,
        "unsure": unsure,
        "evidence error": error,
        "moment error": moment_error,
        "evaluations": float(figures["evaluations"] + figures["gradient_evaluations"]),
        "dim": len(mean),
        "route": figures["route"].split()[0],
    }
