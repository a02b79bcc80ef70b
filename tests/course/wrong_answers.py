"""Plausible mistakes: for each question, edits that turn its solution into a wrong answer.

Each is (text in the solution, what replaces it). Some pass the visible checks on purpose, so that
the hidden tests are tried too.
"""

WRONG_ANSWERS = {
    "01_least_squares": {
        "q2_line": [("len(x) - 2", "len(x) - 1"), ("len(x) - 2", "3")],
        "q3_covariance": [("-mean], [-mean", "mean], [mean"), (".prod().sqrt()", ".sum()")],
        "q4_goodness": [("residuals / sigma", "residuals"), ("- parameters", "- 2")],
        "q5_prediction": [("level=0.95", "level=0.68"), (".log10()", ".log()")],
        "q6_nights": [("night[:, None] == night[None, :]", "torch.eye(len(night))")],
        "q7_generalised": [
            ("cholesky(cov)", "cholesky(torch.eye(len(y)))"),
            ("inverse @ inverse.T", "inverse.T @ inverse"),
        ],
        "q8_selection": [("fit.bic", "fit.aic"), ("min(full_bic)", "max(full_bic)")],
    },
    "02_detection_limits": {
        "q2_three_sigma": [("(0.99)", "(0.995)"), ("(flux - threshold)", "(threshold - flux)")],
        "q3_chi2": [("- 2 * torch", "+ torch"), ("(z[upper])", "(z[upper] * 2**0.5)")],
        "q4_likelihood": [
            ("log_ndtr(torch.where(upper, z, -z))", "ndtr(torch.where(upper, z, -z)).log()"),
            ("torch.where(upper, z, -z)", "z"),
        ],
        "q5_pyro": [("torch.hypot(noise, scatter)", "noise + scatter")],
        "q6_bias": [
            ("survey[~survey.upper]", "survey"),
            (", scatter=True", ""),
            (", survey.yerr", ""),
        ],
        "q7_bound": [("quantile(0.95)", "quantile(0.975)"), ("quantile(0.95)", "mean()")],
        "q8_filling": [
            ("mean - sigma *", "mean -"),
            ("expected_flux(y,", "expected_flux(filled,"),
            ("range(200)", "range(3)"),
        ],
    },
    "03_outliers": {
        "q1_clipping": [(".abs()", ""), ("<= threshold", "<= 3")],
        "q3_mixture": [
            ('dist.Normal(theta["outlier_mean"]', 'dist.Normal(theta["outlier_fraction"]')
        ],
        "q4_pyro": [("Bernoulli(1 - ", "Bernoulli("), (', infer={"enumerate": "parallel"}', "")],
        "q5_membership": [("draws[:, None]", "draws.mean().reshape(1, 1)")],
        "q6_fit": [
            ("outlier_probability.sum()", "flags.sum()"),
            ("outlier_probability.sum()", 'samples["outlier_fraction"].mean() * 30'),
            ("priors=PRIORS, ", ""),
            ("- plain.log_evidence", "/ plain.log_evidence"),
        ],
        "q8_count": [
            ("in chances.T", "in chances.mean(0, keepdim=True).T"),
            ("chances.T[", "chances.T[:3, "),
        ],
    },
    "04_uncertainties": {
        "q2_resampling": [("** -2", "** -1")],
        "q3_jackknife": [("(n - 1) / n", "1 / n"), ("(n - 1) / n", "5 / 6")],
        "q4_errors": [
            ("sf.jackknife", "sf.least_squares"),
            ('errors["slope"]', 'errors["intercept"]'),
        ],
        "q5_derived": [("(1 - level) / 2", "1 - level"), ("* distance", "* 50")],
        "q6_coverage": [(".abs()", "")],
        "q7_both_axes": [
            ("- 2 * slope", "+ 2 * slope"),
            (" + torch.log(2 * math.pi * variance)", ""),
        ],
        "q8_slopes": [
            (
                "1 - holes.xerr.square().mean() / holes.x.var()",
                "1 / (1 + holes.xerr.square().mean() / holes.x.var())",
            ),
            (', x_population="flat"', ""),
        ],
    },
    "05_anomaly_flagging": {
        "q2_threshold": [("log1p(-fraction)", "log1p(fraction)"), ("fraction / width", "fraction")],
        "q3_mixture": [("torch.logaddexp", "torch.maximum")],
        "q4_cut": [("2 * channels", "channels"), (" * math.sqrt(2 * math.pi)", "")],
        "q5_fraction": [("range(50)", "range(1)")],
        "q6_pyro": [("mixture_terms", "threshold_terms"), ('"], width)', '"], data_range)')],
        "q7_flagging": [
            ('found["outlier_fraction"]', "torch.tensor(0.01)"),
            ("sky, spectrum,", "sky, spectrum[:100],"),
        ],
    },
    "06_reweighting": {
        "q2_weights": [(" - math.log(len(log_weights))", ""), ("softmax(0)", "exp()")],
        "q3_summary": [("effective_size(log_weights).sqrt()", "len(values) ** 0.5")],
        "q4_fast": [("math.sqrt(len(scan.power))", "1"), ("math.sqrt(len(scan.power))", "3**0.5")],
        "q5_one_step": [
            ("log_fast(", "colleagues_log_fast("),
            ("averaged_fit.log_evidence + ", ""),
            ("one_step.log_evidence_ratio", "log_evidence_ratio(one_step.log_weights)"),
        ],
        "q6_folding": [("rr - 2", "rr + 2"), ("gain * clean", "gain")],
        "q7_full": [
            ("math.sqrt(len(scan.power))", "len(scan.power)"),
            (".nonzero()", ".T.nonzero()"),
        ],
        "q8_tempering": [
            ("share * len", "0.5 * len"),
            ("range(40)", "range(10)"),
            ("offset +", "0.4 +"),
        ],
    },
}
