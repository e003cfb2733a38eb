"""A module for each public function on models: `optimize`, `check` and `unfuse`."""
