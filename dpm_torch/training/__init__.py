"""The latent SVM: mining, the example cache, the solver, and the Lightning module that runs them."""
