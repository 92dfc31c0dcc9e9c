# The commands write only to `out`: Hydra makes no folder or log of its own, and stays in the working directory.
defaults:
  - _self_
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${sweep_folder:${oc.select:out,null}}
  callbacks:
    sweep:
      _target_: ivector_torch.commands.sweep.Sweep
  job:
    chdir: false
