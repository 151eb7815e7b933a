"""Where pickles of the first release look for the class of a timer."""

from runfold.producer.recording.timer import Timer as Timer
