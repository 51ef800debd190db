"""All that knows MetaSchedule."""
