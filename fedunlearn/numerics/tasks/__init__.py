"""Tasks: each one's targets, outputs, loss, metrics, predictions and Hessian in the outputs.

To add a task, subclass `base.Task` in a new module here, and list it in
`fedunlearn.core.config.task_settings.TASK_DEFINITIONS`.
"""
