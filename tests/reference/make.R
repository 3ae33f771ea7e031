# Simulates data and records what R computes on it, for tests/test_against_r.py.
# Run in this folder: Rscript make.R
# The files here are from sctransform 0.3.5, glmGamPoi 1.10.2 and limma 3.54.1.
set.seed(1)
save_table <- function(table, name) {
  table <- as.data.frame(table)
  table[] <- lapply(table, function(x) if (is.double(x)) signif(x, 9) else x)
  write.csv(table, gzfile(paste0(name, ".csv.gz"), compression = 9), row.names = FALSE, quote = FALSE)
}

# Few enough cells and genes that sctransform draws no sample, and fits the genes in one block.
n_cells <- 160
n_genes <- 240
# Age is centred: with a mean of 50, overdispersion_mle stops short of the optimum for some genes.
cells <- data.frame(
  group = rep(c("a", "b", "c"), length.out = n_cells), age = round(rnorm(n_cells), 2)
)
rate <- rlnorm(n_genes, -0.3, 1.4)
effects <- matrix(rnorm(3 * n_genes) * (runif(n_genes) < 0.2), n_genes)
mu <- outer(rate, rlnorm(n_cells, 0, 0.4)) * exp(effects[, factor(cells$group)])
theta <- 1 / ((0.1 + 0.3 / sqrt(1 + rate)) * rlnorm(n_genes, 0, 0.4))
counts <- matrix(rnbinom(length(mu), mu = mu, size = theta), n_genes)
dimnames(counts) <- list(paste0("g", seq_len(n_genes)), paste0("c", seq_len(n_cells)))
save_table(cells, "cells")
save_table(t(counts), "counts")

for (flavor in c("v1", "v2")) {
  fit <- suppressWarnings(sctransform::vst(
    as(counts, "CsparseMatrix"),
    vst.flavor = if (flavor == "v2") "v2", return_corrected_umi = TRUE, verbosity = 0
  ))
  genes <- rownames(fit$y)
  save_table(data.frame(
    gene = genes,
    step1_theta = fit$model_pars[match(genes, rownames(fit$model_pars)), "theta"],
    theta = fit$model_pars_fit[, "theta"],
    intercept = fit$model_pars_fit[, "(Intercept)"],
    slope_log10 = fit$model_pars_fit[, "log_umi"],
    residual_mean = fit$gene_attr$residual_mean,
    residual_variance = fit$gene_attr$residual_variance,
    first_residual = fit$y[, 1],
    corrected_total = Matrix::rowSums(fit$umi_corrected)
  ), paste0("sct_", flavor))
}

# glm_gp stops after one round, so alternate coefficients and dispersions until convergence.
# Genes that some group lacks are left out: there R keeps rows that scpearson drops.
y <- counts[apply(rowsum(t(counts), cells$group) > 2, 2, all), ][1:60, ]
designs <- c(intercept = "~ 1", factor = "~ group", covariate = "~ group + age")
save_table(do.call(rbind, lapply(names(designs), function(name) {
  design <- model.matrix(as.formula(designs[name]), cells)
  phi <- rep(0.1, nrow(y))
  for (round in 1:15) {
    mu <- glmGamPoi::glm_gp(
      y, design,
      size_factors = colSums(counts), overdispersion = phi, overdispersion_shrinkage = FALSE
    )$Mu
    phi <- glmGamPoi::overdispersion_mle(y, mu, model_matrix = design)$estimate
  }
  data.frame(
    design = name, gene = rownames(y), phi = phi, first_mean = mu[, 1], total_mean = rowSums(mu),
    pearson_ss = rowSums((y - mu)^2 / (mu + phi * mu^2))
  )
})), "glm")

# The first 12 cells as samples, with missing values and weights that the test can make again.
values <- log1p(counts[rowSums(counts[, 1:12] > 0) > 8, 1:12][1:60, ])
design <- model.matrix(~ group + age, cells[1:12, ])
gene <- row(values) - 1
sample <- col(values) - 1
missing <- replace(values, (7 * gene + 3 * sample) %% 11 == 0, NA)
fits <- list(
  complete = limma::lmFit(values, design),
  missing = limma::lmFit(missing, design),
  weighted = limma::lmFit(missing, design, weights = (gene + sample) %% 4 / 2)
)
save_table(do.call(rbind, lapply(names(fits), function(name) {
  fit <- fits[[name]]
  data.frame(
    case = name, gene = rownames(values), df = fit$df.residual, variance = fit$sigma^2,
    moderated_variance = limma::squeezeVar(fit$sigma^2, fit$df.residual)$var.post
  )
})), "limma")
