# Prints the seconds that one call takes: Rscript peers.R <work> <folder>
arguments <- commandArgs(trailingOnly = TRUE)
obs <- read.csv(file.path(arguments[2], "obs.csv"), row.names = 1, stringsAsFactors = TRUE)
path <- file.path(arguments[2], "values")
y <- matrix(readBin(path, "double", file.size(path) / 8), ncol = nrow(obs))
dimnames(y) <- list(paste0("gene", seq_len(nrow(y))), paste0("cell", seq_len(ncol(y))))
rownames(obs) <- colnames(y)

if (startsWith(arguments[1], "sct")) {
  loadNamespace("sctransform")
  loadNamespace("glmGamPoi")
  y <- as(y, "CsparseMatrix")
  flavor <- if (arguments[1] == "sct_v2") "v2"
  work <- function() sctransform::vst(y, n_cells = 5000, vst.flavor = flavor, verbosity = 0)
} else {
  parts <- strsplit(arguments[1], ":")[[1]]
  loadNamespace(parts[1])
  design <- model.matrix(as.formula(parts[2]), obs)
  work <- switch(parts[1],
    limma = function() limma::lmFit(y, design),
    glmGamPoi = function() glmGamPoi::glm_gp(y, design, size_factors = obs$size, on_disk = FALSE)
  )
}
cat("\n", system.time(work())[["elapsed"]], "\n")
