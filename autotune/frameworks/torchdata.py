"""torchdata: what StatefulDataLoader keeps beside torch's own fields."""

# Its place in a resumed epoch, which a copy for a trial must forget.
UNSTARTED_FIELDS = {"next_iter_state": None, "_initial_iter_for_state_dict": False}
