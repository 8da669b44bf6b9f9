"""Pure decisions: statistics, the cost model, the search, selection and findings."""
