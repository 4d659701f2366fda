# From a row's score, label and weight to the gradient that its steps share. See docs/background/learning.md.

from libc.math cimport fabs, log, sqrt
from libc.stdint cimport uint64_t

from pyfmrt.engine._scales cimport follow_labels
from pyfmrt.table._table cimport Running, Totals


cdef extern from *:
    const double LABEL_WINDOW "1e5"
    const double MAX_WINDOW "2000.0"  # in clicks, or about so
    const double MAX_INFORMATION "1e5"
    const double MAX_ERROR "6.0"  # of a regression. Its scale grows until few errors are beyond 3
    const double MIN_VARIANCE "0.125"

cdef struct Loss:  # in units of `scale`
    double grad  # for the bias
    double centered_grad  # for the features
    double deviation
    double curvature
    double scale


cdef inline double _window(const Running* running) noexcept nogil:
    return max(1, min(running.information / 4, MAX_WINDOW))


cdef inline double _effective_weight(Running* running, double weight, double error, double variance) noexcept nogil:
    """The weight over the dispersion, which is about 1 for counts, and else the weights' own unit."""
    cdef double window = _window(running), limit = min(4 * sqrt(window), 30), own = weight / running.dispersion, excess
    if own * fabs(error) > limit:
        own = limit / fabs(error)
    if own * variance > limit * limit:
        own = limit * limit / variance
    if weight > 1:
        excess = own * (own * error * error - variance)
    else:
        excess = -weight * variance * (1 - 1 / running.dispersion)
    # One row can change it much only while there are few.
    running.dispersion *= 1 + max(-0.5, min(excess / window, max(16 / (window * window), 0.25)))
    running.dispersion = max(1, min(running.dispersion, 1e15))
    return own


cdef inline double _centered(Running* running, double grad, double information) noexcept nogil:
    """Features give back the sum of their gradients, so the bias alone holds the going rate, which new ids get."""
    cdef double returned = running.carried_error * min(information / _window(running), 1)
    running.carried_error += grad - returned
    return grad - returned


cdef inline double click_share(const Running* running) noexcept nogil:
    """1 unless clicks are rare, and then ten times their rate."""
    return min(10 * running.variance, 1)


cdef inline double _deviation(
    double share, double variance, double grad, bint has_moments, uint64_t draw
) noexcept nogil:
    """A rare click would shrink its own step, so at a low click rate its expected square stands in for it.

    A small variance is taken as a larger one on fewer rows, since float32 would lose it beside a sum.
    """
    if variance < MIN_VARIANCE:
        variance = MIN_VARIANCE if has_moments or (draw >> 11) * MIN_VARIANCE < variance * 2.0**53 else 0
    return sqrt(share * grad * grad + (1 - share) * (variance + max(grad * grad - 9, 0)))


cdef inline Loss binary_loss(
    Totals* totals, double score, double label, double weight, bint steps_bias, bint has_moments, uint64_t draw
) noexcept nogil:
    """Also takes the part of the bias's step that finds the click rate: Newton's, which falls as 1 over the clicks."""
    cdef Running* running = &totals.running
    cdef double error = score - label, variance = score * (1 - score), known = running.information
    cdef Loss loss
    weight = _effective_weight(running, weight, error, variance)
    loss.grad, loss.curvature, loss.scale = weight * error, weight * variance, 1
    loss.centered_grad = _centered(running, loss.grad, loss.curvature)
    loss.deviation = _deviation(
        click_share(running) ** 2, loss.curvature * min(weight, 1), loss.grad, has_moments, draw
    )
    if steps_bias:
        totals.bias += log((known + 2 * weight * label * (1 - score)) / (known + 2 * weight * score * (1 - label)))
    running.information = min(known + weight * label * (1 - label) + min(weight, 2) * error * error, MAX_INFORMATION)
    running.variance += (variance - running.variance) * max(3 / (totals.rows + 2.0), 1e-4)
    return loss


cdef inline Loss squared_loss(
    Totals* totals, double score, double label, double weight, bint steps_bias, bint has_moments, uint64_t draw
) noexcept nogil:
    """Also follows the labels' scale, and takes the part of the bias's step that finds their mean."""
    cdef Running* running = &totals.running
    cdef double error = max(-1e100, min(score - label, 1e100)), share = min(weight, 1)
    cdef Loss loss
    if steps_bias and totals.rows == 1 and running.information == 1:  # one label says nothing of their spread
        totals.bias, running.information, error = totals.bias - error, 2, 0
    else:
        totals.pair_scale *= follow_labels(&running.labels, label - totals.bias, totals.rows, LABEL_WINDOW)
    loss.scale = sqrt(running.labels.mean_square) if running.labels.count else 1
    error = max(-MAX_ERROR, min(error / loss.scale, MAX_ERROR))
    running.variance += share * (error * error - running.variance) * max(3 / (totals.rows + 2.0), 1e-4)
    weight = _effective_weight(running, weight, error, running.variance)
    loss.grad, loss.curvature = weight * error, weight
    loss.centered_grad = _centered(running, loss.grad, weight)
    loss.deviation = _deviation(0, weight * min(weight, 1) * running.variance, loss.grad, has_moments, draw)
    running.information = min(running.information + weight, MAX_INFORMATION)
    if steps_bias:
        totals.bias -= error * loss.scale * min(2 * weight / running.information, 1)
    return loss
