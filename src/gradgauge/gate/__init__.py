"""The regression gate: two versions of the code, measured in pairs of live workers."""
