"""Grading a class. `batch.grade` leads through the other modules, in this order:

submissions   find each student's file            execution   run it, under sandbox and watchdog
notebooks     read it, trusting nothing           records     store the result, to resume from
identities    decide whose data it gets           marks       merge in the written answers' marks
assembly      put the official cells back         reports     write the grades and the feedback
"""

STAMP = "grading.json"
"""The file that marks a folder as holding grades."""
