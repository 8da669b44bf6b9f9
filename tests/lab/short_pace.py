"""`dltune` with shorter rehearsals, which is all that the lab's small datasets need.

python -m short_pace check ...
"""

from dataclasses import replace

from autotune.stages import pace

# The follow-ups keep their times: each ends once it has its answer.
SHORT_PACE = replace(pace.PACE, check_on_cpu_s=6.0, profile_on_cpu_s=4.0, min_script_s=4.0)
SHORT_PACE = replace(SHORT_PACE, timed_pass_s=0.3, timed_rounds=1, quiet_wait_s=0.0)

if __name__ == "__main__":
    from autotune.cli import main

    pace.PACE = SHORT_PACE
    main()
