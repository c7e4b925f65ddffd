"""Studies: read a study file, plan its runs, execute them, and list them in study.json.

study_file.py and spec.py read the file. candidates.py, variants.py and metrics.py resolve it. plan.py and
evaluations.py create the jobs, which launch.py hands to local.py or slurm.py. runner.py shows the whole sequence.
"""
