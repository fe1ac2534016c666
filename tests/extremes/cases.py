"""Calls for the sweep, as source text, by their degree: `f(s * x) == s ** degree * f(x)`.

`x` and `y` are (6, 12) and of the magnitude under test, and `u` is as large as 1. `square` makes a
well-conditioned matrix of such a tensor, `definite` a Hermitian one, and `image` a (1, 2, 3, 12).
"""

# These hold up to the greatest float.
WHOLE_RANGE = {
    1: """
        x.sum(-1); x.sum(); x.mean(-1); x.mean(0); x.nansum(-1); x.nanmean(-1); x.trace()
        x.std(-1); x.std(); tt.std_mean(x, -1); x.norm(dim=-1); x.norm(3, -1); x.norm(1, -1)
        x.norm(-2, -1); x.norm(0.9, 0); x.norm(inf, -1); tt.dist(x[0], y[0], inf)
        tt.cdist(x, y); tt.cdist(x, y, 1); tt.cdist(x, y, 3); tt.cdist(x[:, :2], y[:, :2])
        F.pdist(x); F.pairwise_distance(x, y, eps=0); x.quantile(0.45, -1); x.nanquantile(0.45, -1)
        x.quantile(0.5, -1, interpolation="midpoint"); tt.lerp(x, y, 0.3); tt.lerp(x, y, u)
        tt.gradient(x); tt.gradient(x, spacing=4, edge_order=2); tt.trapezoid(x)
        tt.trapezoid(x, dx=0.25); tt.histogram(x[0], 3)[1]; tt.bincount(bins(x), x[0])
        tt.addcmul(x, y, u, value=2); tt.addcdiv(x, y, u, value=2); tt.add(x, y, alpha=2)
        F.avg_pool1d(x, 3); F.avg_pool2d(image(x), 2); F.avg_pool2d(image(x), 3, 1, 1)
        F.avg_pool2d(image(x), (3, 12)); F.avg_pool2d(image(x), 2, divisor_override=8)
        F.avg_pool2d(image(x).repeat(1, 1, 30, 10), (90, 120)); F.avg_pool3d(image(x), 2)
        F.adaptive_avg_pool1d(x, 5); F.adaptive_avg_pool2d(image(x), 1)
        F.adaptive_avg_pool2d(image(x), (1, 4)); F.adaptive_avg_pool3d(image(x), (1, 2, 5))
        tt.stochastic_pool2d(image(x), 2, training=False)
        tt.stochastic_pool2d(image(x), (3, 12), training=False)
        tt.stochastic_pool2d(image(x), 3, uniform=image(u)[..., :1, :4].abs().float())
        F.lp_pool1d(x, 2, 3); F.lp_pool1d(x.abs(), 51, 3); F.lp_pool1d(x.abs(), -2.5, 3)
        F.lp_pool2d(image(x), 4, 2, ceil_mode=True); F.lp_pool3d(image(x), 2, 2)
        F.interpolate(image(x), (5, 7), mode="bilinear")
        F.interpolate(image(x), (2, 5), mode="area")
        F.interpolate(image(x), (2, 5), mode="bilinear", antialias=True)
        F.grid_sample(image(x), u.view(1, 6, 6, 2), align_corners=True)
        F.l1_loss(x, y * 0); F.l1_loss(x, y * 0, weight=u.abs()); F.nll_loss(x.T, bins(x))
        F.nll_loss(x.T, bins(x), u[:, 0].abs()); F.hinge_embedding_loss(x, u.sign(), 0)
        F.margin_ranking_loss(x, y * 0, u.sign()); F.multi_margin_loss(x.T * 0.5, bins(x), 1, 0)
        L.vector_norm(x, 2, -1); L.matrix_norm(square(x)); L.matrix_norm(square(x), -1)
        xp.mean(x, axis=1); xp.std(x, axis=1); xp.nanmean(x, axis=1); xp.nanstd(x, axis=1)
        xp.nansum(x, axis=1); xp.median(x, axis=1); xp.nanmedian(x, axis=1)
        xp.quantile(x, 0.45, axis=1); xp.nanquantile(x, 0.45, axis=1); xp.gradient(x, axis=1)
        xp.linalg.vector_norm(x, axis=1); xp.linalg.matrix_norm(square(x)); xp.linalg.trace(x)
    """,
    2: """
        x.var(-1); x.var(); tt.var_mean(x, -1)[0]; xp.var(x, axis=1); xp.nanvar(x, axis=1)
        tt.cov(x); tt.cov(x, aweights=u[0].abs()); F.mse_loss(x, y, reduction="none")
        L.det(square(x)[:2, :2]); x[:, :2].prod(-1)
    """,
    0: """
        F.layer_norm(x, [12], eps=0); F.rms_norm(x, [12], eps=0); F.group_norm(x[None], 2, eps=0)
        F.batch_norm(x.T, None, None, training=True, eps=0); F.instance_norm(x[None], eps=0)
        F.normalize(x, eps=0); F.normalize(x, 1, eps=0); F.normalize(x, 3, eps=0)
        F.cosine_similarity(x, y, eps=0); F.local_response_norm(image(x), 2, 1, 0.5, 0)
        tt.corrcoef(x); x / y; tt.histogram(x[0], 3)[0]; tt.histc(x.abs(), 4)
        L.cond(square(x), 1); L.cond(square(x), "fro"); tt.cov(u, aweights=x[0].abs())
        tt.gradient(x, spacing=[steps(y)], dim=1); F.nll_loss(u.T, bins(x), x[:, 0].abs())
        F.l1_loss(u, u * 0, weight=x.abs())
    """,
    -1: """
        x.reciprocal(); tt.native_layer_norm(x, [12], None, None, 0)[2]
        tt.histogram(x[0], 3, density=True)[0]
    """,
    None: """
        F.layer_norm(x, [12]); F.layer_norm(x[:, :1].expand(6, 12), [12]); F.normalize(x)
        F.rms_norm(x, [12], eps=1e-6); F.group_norm(x[None], 2); F.instance_norm(x[None])
        F.batch_norm(x.T, y[:, 0], y[:, 0].abs()); running_statistics(x); x.renorm(2, 0, 1)
        F.local_response_norm(image(x), 2); F.cosine_similarity(x, y)
        F.cosine_embedding_loss(x, y, u[:, 0].sign(), reduction="none")
        x.logsumexp(-1); x.logcumsumexp(-1); x.softmax(-1); x.log_softmax(-1); F.softmin(x, -1)
        F.cross_entropy(x.T * 0.5, bins(x)); F.cross_entropy(x * 0.5, u.abs() / 12)
        F.cross_entropy(x.T * 0.5, bins(x), label_smoothing=0.5); F.softplus(x, threshold=inf)
        F.huber_loss(x, y * 0, "none", 0.25); F.smooth_l1_loss(x, y * 0, reduction="none", beta=4)
        F.smooth_l1_loss(x, y, reduction="none", beta=1e-20); F.glu(x)
        F.gaussian_nll_loss(x, y * 0, y.abs(), reduction="none"); F.soft_margin_loss(x, u.sign())
        F.binary_cross_entropy_with_logits(x, u.abs()); F.multilabel_soft_margin_loss(x, u.abs())
        F.kl_div(u * 0 + 87.5, x.abs(), reduction="none")
        F.kl_div(x, u.abs(), reduction="batchmean")
        F.poisson_nll_loss(y.abs(), x.abs(), False, reduction="none")
    """,
}

# docs/differences.md lists what these need: room for a term or a partial sum beside the result.
WITH_ROOM = {
    1: """
        x.cumsum(-1); xp.cumulative_sum(x, axis=1); xp.nancumsum(x, axis=1); x.diff(3)
        tt.cumulative_trapezoid(x); tt.trapezoid(u, x); tt.gradient(x, spacing=[steps(u)], dim=1)
        tt.addr(x, y[:, 0], u[0], alpha=2, beta=2); tt.cross(x[:, :3], u[:, :3] * 2, 1)
        x.index_add(1, bins(x), y); x.scatter_add(1, bins(x).expand(6, 12), y)
        x.index_reduce(1, bins(x), y, "mean"); F.embedding_bag(bins(x).view(2, 6), x.T)
        F.interpolate(image(x), (5, 7), mode="bicubic"); F.fold(x.view(1, 6, 12), (4, 6), (2, 3))
        tt.avg_pool2d_backward(image(x), (1, 2, 3, 12), 3, 1, 1); x @ u.T
        L.matrix_norm(square(x), "nuc"); L.svdvals(square(x)); L.eigvalsh(definite(x))
        L.qr(square(x)).R.abs(); L.lu(square(x)).U; L.solve(square(u), x)
        L.lstsq(square(u), x).solution; L.solve_triangular(square(u).triu(), x, upper=True)
        tt.cholesky_solve(x, square(u)); tt.svd_lowrank(square(x)).S
        tt.fft.fft(x, norm="forward"); tt.fft.irfft(x); tt.fft.fft2(x, norm="ortho")
    """,
    2: "F.mse_loss(x, y); L.vecdot(x, y); tt.cross(x[:, :3], y[:, :3], 1)",
    0.5: "L.cholesky(definite(x))",
    0: """
        L.cond(square(x)); L.matrix_rank(square(x)); L.solve(square(x), y)
        L.lstsq(square(x), y).solution; L.slogdet(square(x)).sign
    """,
    -1: "L.inv(square(x)); L.pinv(square(x)); L.pinv(definite(x), hermitian=True)",
    None: """
        F.triplet_margin_loss(x, y, -y); F.multilabel_margin_loss(x, bins(x).expand(6, 12))
        L.slogdet(square(x)).logabsdet; tt.logdet(definite(x)); tt.knn(x, y, 2, metric="l2")[0]
        tt.knn(x, y, 2, metric="cosine")[0]
    """,
}


def _degrees(table):
    return {
        call: degree
        for degree, calls in table.items()
        for line in calls.strip().splitlines()
        for call in line.strip().split("; ")
    }


NEEDS_ROOM = set(_degrees(WITH_ROOM))
DEGREES = _degrees(WHOLE_RANGE) | _degrees(WITH_ROOM)
# On a GPU these take a subnormal step for zero, so they need room at both ends.
BY_SINGULAR_VECTORS = {
    call for call in NEEDS_ROOM if call.startswith(("L.pinv", "L.lstsq", "tt.svd_lowrank"))
}
