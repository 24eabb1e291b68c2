"""From files and options to a directory of results, for one lens or a catalogue."""
