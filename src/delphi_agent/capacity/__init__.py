"""What a node has, and how its tenants share it.

limits.py      the memory, descriptors and tasks that the process really has
plan.py        divides those into budgets
budget.py      one resource, the rule that shares it, and the line of those who wait for it
disk.py        the budget of a file system, whose free space is measured
threads.py     a pool of threads under a budget
pacing.py      shares the processor among work that grows with a caller's input
file_work.py   the threads that work on files
helpers.py     starts the processes that check schemas and decode images
heap.py        gives freed memory back to the system
"""
