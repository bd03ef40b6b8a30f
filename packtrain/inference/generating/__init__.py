"""What serves generate.py.

Its work is in tasks.py, scoring.py, file_scoring.py and rescoring.py, and its terminal in chat.py,
terminal.py and watched_episodes.py. Its files are those of completions_file.py, episode_lines.py,
output_file.py, scores_file.py and progress_file.py.
"""
