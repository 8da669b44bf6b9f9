"""How long each part of a rehearsal takes. The budget can still cut any of them short."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pace:
    # The length of a rehearsal, which its parts share.
    check_on_cpu_s: float = 22.0
    check_on_accelerator_s: float = 45.0
    profile_on_cpu_s: float = 8.0
    profile_on_accelerator_s: float = 20.0
    min_script_s: float = 8.0  # for a script's own epochs, and again for the rest of its rehearsal

    # Short reads that most rehearsals make.
    script_epoch_s: float = 0.4  # one shortened epoch of a script
    thinned_batch_s: float = 0.3  # reading for one batch, of which the rest is filled with copies
    max_comparison_s: float = 5.0  # one read of the samples that are compared without workers
    whole_stream_s: float = 1.5  # reading a whole stream without workers
    mutation_s: float = 0.3  # reading samples twice, to see whether that changes them
    unchosen_workers_s: float = 0.3  # checking the data from workers, when `profile` picks none
    new_workers_s: float = 0.2  # reading in a new worker, to see what that changes
    epoch_starts_s: float = 12.0  # to start the workers of all remaining epochs, if that is enough
    scouting_s: float = 0.4  # timing reads in workers, without making a batch
    min_speed_s: float = 1.5  # one measurement of speed in `check`
    max_speed_s: float = 3.0

    # Timing a script's own loop.
    timed_pass_s: float = 1.5  # over one loader
    timed_rounds: int = 2  # in which the user's settings and ours take turns, at least
    longest_timed_launch_s: float = 120.0
    relaunched_rehearsal_s: float = 16.0  # of a script that is only watched, which gets half

    # Follow-ups, which run only after something suspicious. Each ends once it has its answer.
    heap_settling_s: float = 12.0  # to tell heap fragmentation from a leak
    cache_filling_s: float = 90.0  # to see whether a cache levels off
    suspect_stream_s: float = 30.0  # reading a whole stream whose workers seem to overlap
    one_share_s: float = 5.0  # reading one worker's share of a stream, if it seems to be random
    randomness_s: float = 2.0  # reading more of the samples that may be random
    odd_labels_s: float = 10.0  # reading samples one by one, to name those with odd labels
    non_finite_s: float = 20.0  # stepping on samples one by one, to name the one behind a NaN
    failed_sample_s: float = 1.0  # reading a failed sample again without workers
    failed_epoch_s: float = 20.0  # the same, where the sample is not known
    control_s: float = 30.0  # running a failed script as far again, while only watching it
    quiet_wait_s: float = 10.0  # for other programs to leave the CPUs, before measuring again
    failed_kernel_s: float = 60.0  # stepping on samples one by one, after a CUDA error


PACE = Pace()  # what every command uses. A test may replace it before it starts one
