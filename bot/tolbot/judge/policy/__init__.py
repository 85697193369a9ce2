"""The promise's one home: nothing else puts a suggestion, a candidate or an edit into a finding."""
