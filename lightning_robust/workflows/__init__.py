"""What users run on a model: audits, comparisons, searches and exports. `reports` holds their public names."""
